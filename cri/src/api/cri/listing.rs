//! A list on its way to a client, whole or in batches. Its items are made only as they are needed.

use std::iter::Peekable;

use anyhow::Result;
use davit_proto::cri::MAX_MESSAGE;
use futures_util::stream;
use prost::Message;

use crate::api::allowance::counted;
use crate::api::{Items, Reply, status_of};
use crate::fault::fault;
use crate::memory::{CLIENTS, Need, Share};
use crate::task;

/// The size at which a batch is full.
const BATCH: usize = 1 << 20;

pub struct Listing<T> {
    items: Peekable<Box<dyn Iterator<Item = Result<T>> + Send>>,
    /// Whether making an item can block.
    blocks: bool,
    /// The memory of the item that was made for a batch that had no room for it.
    ahead: Option<Share>,
}

impl<T: Message + 'static> Listing<T> {
    pub fn from_memory(items: impl Iterator<Item = T> + Send + 'static) -> Self {
        Self { blocks: false, ..Self::measured(items.map(Ok)) }
    }

    pub fn measured(items: impl Iterator<Item = Result<T>> + Send + 'static) -> Self {
        Self {
            items: (Box::new(items) as Box<dyn Iterator<Item = _> + Send>).peekable(),
            blocks: true,
            ahead: None,
        }
    }

    pub async fn whole<R>(self, wrap: fn(Vec<T>) -> R) -> Reply<R> {
        match self.next(MAX_MESSAGE).await.map_err(status_of)? {
            (items, share, None) => Ok(counted(wrap(items), share)),
            _ => Err(status_of(fault!(
                ResourceExhausted,
                "the list is over the limit of {MAX_MESSAGE} bytes for a reply; filter it, or use its Stream call"
            ))),
        }
    }

    /// Each item once, in batches of which none is empty.
    pub fn batches<R: Send + 'static>(self, wrap: fn(Vec<T>) -> R) -> Items<R> {
        Box::pin(stream::try_unfold(Some(self), move |rest| async move {
            let Some(rest) = rest else { return Ok(None) };
            let (batch, _, rest) = rest.next(BATCH).await.map_err(status_of)?;
            Ok((!batch.is_empty()).then(|| (wrap(batch), rest)))
        }))
    }

    async fn next(self, size: usize) -> Result<(Vec<T>, Share, Option<Self>)> {
        if self.blocks { task::blocking(move || self.take(size)).await } else { self.take(size) }
    }

    /// As many items as fit in `size`, or else one, and the rest if there are more.
    fn take(mut self, size: usize) -> Result<(Vec<T>, Share, Option<Self>)> {
        let (mut taken, mut share, mut total) = (Vec::new(), CLIENTS.seize(0), 0);
        while let Some(item) = self.items.peek() {
            let length = item.as_ref().map_or(0, T::encoded_len);
            total += length;
            if total > size && !taken.is_empty() {
                self.ahead = Some(CLIENTS.take(Need::List, 2 * length)?);
                return Ok((taken, share, Some(self)));
            }
            // An item takes about twice the room of its encoding.
            share.grow_to(Need::List, 2 * total)?;
            taken.extend(self.items.next().transpose()?);
        }
        Ok((taken, share, None))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::StreamExt;

    use super::*;

    #[tokio::test]
    async fn batches_are_bounded_and_never_empty() {
        CLIENTS.set_size(usize::MAX);
        let lengths = async |sizes: &'static [usize]| {
            let items = Listing::from_memory(sizes.iter().map(|size| "x".repeat(*size)));
            items.batches(|batch| batch.len()).map(Result::unwrap).collect::<Vec<_>>().await
        };
        assert_eq!(lengths(&[]).await, [0; 0]);
        assert_eq!(lengths(&[400_000, 400_000, 400_000, 2 * BATCH, 1]).await, [2, 1, 1, 1]);
    }
}
