//! Seeded chance, so that a failing run can be repeated, and the length of such runs.

use std::cell::Cell;

pub struct Dice(Cell<u64>);

impl Dice {
    /// `DAVIT_TEST_SEED` gives other runs.
    pub fn new(seed: u64) -> Self {
        let other = std::env::var("DAVIT_TEST_SEED").map_or(0, |seed| seed.parse::<u64>().unwrap());
        Self(Cell::new(seed ^ other.rotate_left(16)))
    }

    pub fn roll(&self, sides: u64) -> u64 {
        self.0.set(
            self.0
                .get()
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1_442_695_040_888_963_407),
        );
        (self.0.get() >> 33) % sides
    }

    pub fn pick<'a, T>(&self, items: &'a [T]) -> &'a T {
        &items[self.roll(items.len() as u64) as usize]
    }
}

/// The short length, or under `make soak` the long one. `DAVIT_TEST_ROUNDS` overrides both.
pub fn rounds(short: u64, long: u64) -> u64 {
    let usual = if std::env::var_os("DAVIT_SOAK").is_some() { long } else { short };
    std::env::var("DAVIT_TEST_ROUNDS").map_or(usual, |rounds| rounds.parse().unwrap())
}
