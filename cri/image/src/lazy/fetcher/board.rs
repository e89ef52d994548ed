//! Which blocks of the blobs are here, and which to fetch next. It does no input or output.

use std::collections::BTreeSet;
use std::ops::Range;

pub(super) const BLOCK: u64 = 256 << 10;
/// Round trips decide how long a start takes, so a file brings the blocks that follow it.
const AT_LEAST: usize = 4;
/// The most blocks in one request. A file whose block is in flight waits for those before it.
const AT_MOST: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Missing,
    Claimed,
    Here,
}

/// Blocks of one layer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub layer: usize,
    pub blocks: Range<usize>,
}

#[derive(Default)]
pub(super) struct Board {
    layers: Vec<Layer>,
    /// What opens wait for, the shortest first: its length, a ticket, the layer and the first block.
    wanted: BTreeSet<(usize, u64, usize, usize)>,
    tickets: u64,
}

#[derive(Default)]
struct Layer {
    states: Vec<State>,
    here: usize,
    /// No block before this one is missing.
    front: usize,
    landmark: usize,
    /// The ticket of the latest open, and where the download goes on from.
    latest: u64,
    cursor: usize,
    /// Whether the blob has been found to have its digest.
    is_sound: bool,
}

pub(super) struct Ticket((usize, u64, usize, usize));

pub(super) fn blocks(bytes: Range<u64>) -> Range<usize> {
    let number = |block: u64| usize::try_from(block).unwrap_or(usize::MAX);
    number(bytes.start / BLOCK)..number(bytes.end.div_ceil(BLOCK))
}

impl Board {
    /// Layers are numbered in the order in which they are added.
    pub fn add(&mut self, size: u64, landmark: u64, is_sound: bool) {
        let (count, landmark) = (blocks(0..size).end, blocks(0..landmark).end);
        let (state, here) = if is_sound { (State::Here, count) } else { (State::Missing, 0) };
        let states = vec![state; count];
        self.layers.push(Layer {
            states,
            here,
            front: here,
            landmark,
            is_sound,
            ..Layer::default()
        });
    }

    pub fn want(&mut self, run: &Run) -> Ticket {
        self.tickets += 1;
        let want = (run.blocks.len(), self.tickets, run.layer, run.blocks.start);
        self.wanted.insert(want);
        let layer = &mut self.layers[run.layer];
        (layer.latest, layer.cursor) = (self.tickets, run.blocks.start);
        Ticket(want)
    }

    pub fn forget(&mut self, ticket: &Ticket) {
        self.wanted.remove(&ticket.0);
    }

    /// Takes blocks that an open waits for.
    pub fn claim_wanted(&mut self) -> Option<Run> {
        let (layer, blocks) = self.wanted.iter().find_map(|&(length, _, layer, start)| {
            let first = self.layers[layer].first_missing(start..start + length)?;
            Some((layer, first..(start + length).max(first + AT_LEAST)))
        })?;
        Some(self.claim(layer, blocks))
    }

    /// Takes blocks that nobody waits for yet. Those before a landmark come first. Programs tend to
    /// open what lies after their last file, so that is next. Of layers that nothing has been opened
    /// in, the one with most left goes first.
    pub fn claim_any(&mut self) -> Option<Run> {
        for layer in &mut self.layers {
            let all = layer.states.len();
            layer.front = layer.first_missing(layer.front..all).unwrap_or(all);
        }
        let left = |layer: &Layer| layer.states.len() - layer.front;
        let open = self.layers.iter_mut().enumerate().filter(|(_, layer)| left(layer) > 0);
        let (number, layer) =
            open.max_by_key(|(_, it)| (it.front < it.landmark, it.latest, left(it)))?;
        let (all, is_free) = (layer.states.len(), layer.front >= layer.landmark);
        let start =
            layer.first_missing(layer.cursor..all).filter(|_| is_free).unwrap_or(layer.front);
        layer.cursor = start;
        Some(self.claim(number, start..all))
    }

    fn claim(&mut self, layer: usize, blocks: Range<usize>) -> Run {
        let states =
            self.layers[layer].states[blocks.start..].iter_mut().take(blocks.len().min(AT_MOST));
        let free = states.take_while(|state| **state == State::Missing);
        let count = free.map(|state| *state = State::Claimed).count();
        Run { layer, blocks: blocks.start..blocks.start + count }
    }

    pub fn deliver(&mut self, run: Run) {
        self.layers[run.layer].change(run.blocks, State::Claimed, State::Here);
    }

    pub fn give_up(&mut self, run: Run) {
        self.layers[run.layer].change(run.blocks, State::Claimed, State::Missing);
    }

    /// Has blocks fetched again. Once all of a blob is here, only its digest decides about that.
    pub fn doubt(&mut self, run: Run) {
        if !self.is_whole(run.layer) {
            self.layers[run.layer].change(run.blocks, State::Here, State::Missing);
        }
    }

    /// Takes the verdict on a whole blob.
    pub fn judge(&mut self, layer: usize, is_sound: bool) {
        let layer = &mut self.layers[layer];
        layer.is_sound = is_sound;
        if !is_sound {
            layer.cursor = 0;
            layer.change(0..layer.states.len(), State::Here, State::Missing);
        }
    }

    /// How many blocks at the front of a run are here.
    pub fn count_here(&self, run: &Run) -> usize {
        let states = &self.layers[run.layer].states[run.blocks.clone()];
        states.iter().take_while(|state| **state == State::Here).count()
    }

    pub fn is_whole(&self, layer: usize) -> bool {
        self.layers[layer].here == self.layers[layer].states.len()
    }

    pub fn is_sound(&self, layer: usize) -> bool {
        self.layers[layer].is_sound
    }
}

impl Layer {
    fn first_missing(&self, blocks: Range<usize>) -> Option<usize> {
        (blocks.start.max(self.front)..blocks.end)
            .find(|block| self.states[*block] == State::Missing)
    }

    fn change(&mut self, blocks: Range<usize>, from: State, to: State) {
        if to == State::Missing {
            self.front = self.front.min(blocks.start);
        }
        for state in self.states[blocks].iter_mut().filter(|state| **state == from) {
            *state = to;
            self.here =
                self.here + usize::from(to == State::Here) - usize::from(from == State::Here);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(layer: usize, blocks: Range<usize>) -> Run {
        Run { layer, blocks }
    }

    fn board(layers: &[(u64, u64)]) -> Board {
        let mut board = Board::default();
        layers.iter().for_each(|(size, landmark)| board.add(size * BLOCK, landmark * BLOCK, false));
        board
    }

    #[test]
    fn what_lies_before_a_landmark_comes_first_and_then_the_longest_rest() {
        let mut board = board(&[(40, 0), (20, 17), (30, 0)]);
        let order: Vec<_> = std::iter::from_fn(|| board.claim_any()).collect();
        let expected = [
            (1, 0..16),
            (1, 16..20),
            (0, 0..16),
            (2, 0..16),
            (0, 16..32),
            (2, 16..30),
            (0, 32..40),
        ];
        assert_eq!(order, expected.map(|(layer, blocks)| run(layer, blocks)));
    }

    #[test]
    fn the_download_goes_on_after_the_file_that_was_opened_last() {
        let mut board = board(&[(20, 0), (30, 0), (8, 0)]);
        let _tickets = [board.want(&run(2, 0..1)), board.want(&run(0, 10..11))];
        let order: Vec<_> = std::iter::from_fn(|| board.claim_any()).take(4).collect();
        assert_eq!(order, [run(0, 10..20), run(0, 0..10), run(2, 0..8), run(1, 0..16)]);
    }

    #[test]
    fn a_small_file_goes_before_a_large_one_and_brings_its_neighbours() {
        let mut board = board(&[(100, 0)]);
        let _tickets = [board.want(&run(0, 10..30)), board.want(&run(0, 50..51))];
        let order: Vec<_> = std::iter::from_fn(|| board.claim_wanted()).collect();
        assert_eq!(order, [run(0, 50..54), run(0, 10..26), run(0, 26..30)]);
    }

    #[test]
    fn blocks_that_were_given_up_or_doubted_are_fetched_again_unless_the_blob_is_whole() {
        let mut board = board(&[(3, 0)]);
        board.claim_any();
        board.deliver(run(0, 0..2));
        board.give_up(run(0, 2..3));
        board.doubt(run(0, 1..2));
        assert_eq!(board.claim_any(), Some(run(0, 1..3)));
        board.deliver(run(0, 1..3));
        board.doubt(run(0, 1..2));
        assert_eq!(board.claim_any(), None);
        board.judge(0, false);
        assert_eq!(board.claim_any(), Some(run(0, 0..3)));
    }
}
