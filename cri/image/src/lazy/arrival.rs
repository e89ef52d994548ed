//! An image that is still arriving, as its record and its containers hold it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::helper::Claim;
use super::site::{Plan, Site};
use crate::Digest;
use crate::error::Error;

/// A hold on an arriving image. The download is abandoned when the last one is dropped.
#[derive(Clone)]
pub struct Arrival {
    news: watch::Receiver<News>,
    /// Absent if it had failed before the store was opened.
    ground: Option<Arc<Ground>>,
}

/// What an image's steward and those who hold the image share.
pub(super) struct Ground {
    pub site: Site,
    pub plan: Plan,
    /// Each of its receivers is a hold on the image.
    pub news: watch::Sender<News>,
    /// It can be had until the site is dismantled.
    pub claim: OnceLock<Weak<Claim>>,
}

impl Ground {
    pub fn new(site: &Site, plan: Plan) -> Arc<Self> {
        Arc::new(Self {
            site: site.clone(),
            plan,
            news: Default::default(),
            claim: OnceLock::new(),
        })
    }

    pub fn arrival(self: &Arc<Self>) -> Arrival {
        Arrival { news: self.news.subscribe(), ground: Some(self.clone()) }
    }
}

/// How an arriving image stands.
#[derive(Clone, Debug, Default)]
pub struct News {
    /// Some of the opens that have waited for 50 ms or more, each under a number of its own.
    pub waits: BTreeMap<u64, Wait>,
    /// What holds the download or the unpacking up.
    pub trouble: Option<String>,
    /// The id of the ordinary image that it has become, or why its containers must be stopped.
    pub end: Option<Result<Digest, Error>>,
}

/// An open that waits for its file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    /// What [`Lease::gated`](crate::Lease::gated) was given for the mount.
    pub view: String,
    /// In the image.
    pub path: String,
    /// In nanoseconds since 1970.
    pub began: i64,
}

/// The layers of an overlay of an arriving image. They can be mounted for as long as this is held.
pub struct Gated {
    /// The lower directories, top-most first.
    pub layers: Vec<PathBuf>,
    /// The mount on which those lie that stand in for a missing layer.
    pub metadata: PathBuf,
    /// The data-only layers, in order.
    pub data: [PathBuf; 4],
    _claim: Arc<Claim>,
}

impl Arrival {
    pub(crate) fn failed(error: Error) -> Self {
        let news = News { end: Some(Err(error)), ..News::default() };
        Self { news: watch::channel(news).1, ground: None }
    }

    /// Follows its state. Each receiver is a hold too.
    pub fn news(&self) -> watch::Receiver<News> {
        self.news.clone()
    }

    /// Waits for [`News::end`].
    pub async fn end(&self) -> Result<Digest, Error> {
        let mut news = self.news();
        let end = news.wait_for(|news| news.end.is_some()).await.ok().and_then(|it| it.end.clone());
        end.unwrap_or_else(|| Err(Error::unavailable("its download has been abandoned")))
    }

    pub(crate) fn site(&self) -> Option<&Site> {
        Some(&self.ground.as_ref()?.site)
    }

    /// The id that the image will have.
    pub(crate) fn config(&self) -> Option<&Digest> {
        Some(&self.ground.as_ref()?.plan.config)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.ground.as_ref().map_or(0, |ground| ground.plan.bytes)
    }

    /// The slots of its layers, top-most first.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &str> {
        self.ground
            .iter()
            .flat_map(|ground| ground.plan.layers.iter().rev())
            .map(|layer| &*layer.slot)
    }

    /// `layers` are the keys and directories of its slots. `None` once those can be used as they are.
    pub(crate) fn gated(
        &self,
        view: &str,
        layers: impl Iterator<Item = (String, PathBuf)>,
    ) -> Result<Option<Gated>, Error> {
        let claim = self.ground.as_ref().and_then(|ground| ground.claim.get()?.upgrade());
        if let Some(end) = self.news.borrow().end.clone() {
            return end.map(|_| None);
        }
        let claim = claim.ok_or_else(|| Error::unavailable("its download has been abandoned"))?;
        let layers = layers.map(|(key, dir)| self.stand_in(&key).unwrap_or(dir)).collect();
        let (metadata, data) = (claim.site.meta(), claim.site.data_layers(view));
        Ok(Some(Gated { layers, metadata, data, _claim: claim }))
    }

    /// What stands in for the tree of a slot, if that was missing.
    pub(crate) fn stand_in(&self, key: &str) -> Option<PathBuf> {
        let Ground { site, plan, .. } = &**self.ground.as_ref()?;
        let (number, _) = plan.missing().find(|(number, _)| plan.layers[*number].slot == key)?;
        Some(site.meta().join(site.name(number)))
    }
}

impl Gated {
    /// Further options of the mount. The second gives all files one device number, as ever.
    pub const OPTIONS: &str = "metacopy=on,xino=on";
}

impl fmt::Debug for Arrival {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Arrival").field(&self.site()).finish()
    }
}
