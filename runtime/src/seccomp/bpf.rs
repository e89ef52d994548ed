//! Classic BPF, and a pass that shortens what libseccomp emits.
//!
//! libseccomp tests for each system call by itself, and the kernel takes about a microsecond to
//! load an instruction. Most calls share their verdict with their neighbours, so a search among
//! ranges decides the same with a quarter of the instructions.

use std::collections::BTreeMap;

/// Reads a word of the call's description into the accumulator.
pub const LOAD: u16 = 0x20;
pub const LOAD_CONSTANT: u16 = 0x00;
const AND: u16 = 0x54;
pub const JUMP: u16 = 0x05;
pub const IF_EQUAL: u16 = 0x15;
pub const IF_ABOVE: u16 = 0x25;
const IF_AT_LEAST: u16 = 0x35;
pub const RETURN: u16 = 0x06;

/// `then` and `otherwise` are how many instructions a comparison skips.
pub fn instruction(code: u16, then: u8, otherwise: u8, operand: u32) -> u64 {
    let ([a, b], [c, d, e, f]) = (code.to_ne_bytes(), operand.to_ne_bytes());
    u64::from_ne_bytes([a, b, then, otherwise, c, d, e, f])
}

fn parts(instruction: u64) -> (u16, usize, usize, u32) {
    let [a, b, then, otherwise, c, d, e, f] = instruction.to_ne_bytes();
    (u16::from_ne_bytes([a, b]), then.into(), otherwise.into(), u32::from_ne_bytes([c, d, e, f]))
}

/// A program with the same verdicts. Each run of comparisons becomes a binary search. `None` if
/// that is no shorter, or the program has an instruction that is not understood here.
pub fn shorten(program: &[u64]) -> Option<Vec<u64>> {
    let mut new = Backwards::default();
    // Where each load, mask and return has gone, by its old index. Equal returns become one.
    let (mut places, mut returns) = (BTreeMap::new(), BTreeMap::new());
    for (index, &old) in program.iter().enumerate().rev() {
        let place = match parts(old).0 {
            RETURN => *returns.entry(old).or_insert_with(|| new.put(old)),
            LOAD | AND => {
                let exits = exits(program, index + 1)?.into_iter();
                let exits = exits.map(|(first, exit)| Some((first, *places.get(&exit)?)));
                let mut ranges: Vec<_> = exits.collect::<Option<_>>()?;
                ranges.dedup_by_key(|(_, place)| *place);
                let search = new.search(&ranges)?;
                new.within(0, search)?;
                new.put(old)
            }
            JUMP | IF_EQUAL | IF_ABOVE | IF_AT_LEAST => continue,
            _ => return None,
        };
        places.insert(index, place);
    }
    new.within(0, *places.get(&0)?)?;
    (new.0.len() < program.len()).then(|| new.0.into_iter().rev().collect())
}

/// Follows the jumps from `start` for every value of the accumulator. Maps the first value of
/// each range to the instruction at which that range comes out.
fn exits(program: &[u64], start: usize) -> Option<BTreeMap<u32, usize>> {
    let (mut exits, mut pending) = (BTreeMap::new(), vec![(start, 0..1u64 << 32)]);
    while let Some((index, values)) = pending.pop() {
        let (code, then, otherwise, operand) = parts(*program.get(index)?);
        let (next, bound) = (index + 1, u64::from(operand));
        let matching = match code {
            IF_EQUAL => bound..bound + 1,
            IF_ABOVE => bound + 1..u64::MAX,
            IF_AT_LEAST => bound..u64::MAX,
            JUMP => {
                pending.push((next + usize::try_from(operand).ok()?, values));
                continue;
            }
            _ => {
                exits.insert(values.start.try_into().ok()?, index);
                continue;
            }
        };
        let [from, to] =
            [matching.start, matching.end].map(|at| at.clamp(values.start, values.end));
        let paths =
            [(otherwise, values.start..from), (then, from..to), (otherwise, to..values.end)];
        let taken = paths.into_iter().filter(|(_, values)| !values.is_empty());
        pending.extend(taken.map(|(skip, values)| (next + skip, values)));
    }
    Some(exits)
}

/// A program that is written from its end, since jumps lead only forward. A place counts from there.
#[derive(Default)]
struct Backwards(Vec<u64>);

impl Backwards {
    fn put(&mut self, instruction: u64) -> usize {
        self.0.push(instruction);
        self.0.len()
    }

    /// A place that leads to `place`, and to which the next instruction skips at most `reach`.
    fn within(&mut self, reach: usize, place: usize) -> Option<usize> {
        let skip = self.0.len() - place;
        Some(if skip <= reach {
            place
        } else {
            self.put(instruction(JUMP, 0, 0, skip.try_into().ok()?))
        })
    }

    /// Leads the accumulator to its range's place. A range ends where the next begins.
    fn search(&mut self, ranges: &[(u32, usize)]) -> Option<usize> {
        if ranges.len() < 2 {
            return Some(ranges.first()?.1);
        }
        let (lower, upper) = ranges.split_at(ranges.len() / 2);
        let (then, otherwise) = (self.search(upper)?, self.search(lower)?);
        // A comparison skips at most 255, and the second long jump would come in between.
        let (then, otherwise) = (self.within(254, then)?, self.within(255, otherwise)?);
        let [then, otherwise] =
            [then, otherwise].map(|place| u8::try_from(self.0.len() - place).ok());
        Some(self.put(instruction(IF_AT_LEAST, then?, otherwise?, upper[0].0)))
    }
}

#[cfg(test)]
mod tests {
    use libseccomp::ScmpSyscall;
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    /// What the kernel would answer. `words` are the number, the architecture, the instruction
    /// pointer and the arguments.
    fn verdict(program: &[u64], words: &[u32; 16]) -> u32 {
        let (mut index, mut value) = (0, 0);
        loop {
            let (code, then, otherwise, operand) = parts(program[index]);
            let branch = |holds| if holds { then } else { otherwise };
            index += 1;
            match code {
                LOAD => value = words[operand as usize / 4],
                AND => value &= operand,
                JUMP => index += operand as usize,
                IF_EQUAL => index += branch(value == operand),
                IF_ABOVE => index += branch(value > operand),
                IF_AT_LEAST => index += branch(value >= operand),
                _ => return operand,
            }
        }
    }

    fn name(number: i32) -> Option<String> {
        ScmpSyscall::from(number).get_name().ok()
    }

    /// libseccomp's own program, which allows 300 calls whatever their arguments.
    fn compiled(mut rules: Vec<Value>) -> Vec<u64> {
        let names: Vec<_> = (100..400).filter_map(name).collect();
        rules.push(json!({"names": names, "action": "SCMP_ACT_ALLOW"}));
        let architectures = ["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"];
        let profile = json!({"defaultAction": "SCMP_ACT_ERRNO", "architectures": architectures, "syscalls": rules});
        super::super::compile::compile(&profile).unwrap().program
    }

    #[test]
    fn a_run_of_calls_with_one_verdict_takes_a_fraction_of_the_instructions() {
        let program = compiled(Vec::new());
        assert!(shorten(&program).unwrap().len() < program.len() / 3);
    }

    #[test]
    fn a_program_with_another_instruction_is_left_alone() {
        let mut program = compiled(Vec::new());
        program.insert(1, instruction(0x45, 0, 0, 1));
        assert_eq!(shorten(&program), None);
    }

    fn word() -> impl Strategy<Value = u32> {
        prop_oneof![4 => 0..4u32, 1 => Just(u32::MAX)]
    }

    fn rule() -> impl Strategy<Value = Value> {
        let operator = prop::sample::select(&["NE", "LT", "LE", "EQ", "GE", "GT", "MASKED_EQ"]);
        (0..6, operator, [word(), word(), word()]).prop_map(|(index, operator, [high, low, masked])| {
            let value = u64::from(high) << 32 | u64::from(low);
            json!([{"index": index, "op": format!("SCMP_CMP_{operator}"), "value": value, "valueTwo": masked}])
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_call_gets_the_same_verdict(
            conditions in prop::collection::btree_map(0..100, rule(), 0..60),
            arguments in prop::collection::vec(prop::array::uniform16(word()), 12),
        ) {
            let rules = conditions.into_iter().filter_map(|(number, args)| {
                Some(json!({"names": [name(number)?], "args": args, "action": "SCMP_ACT_ERRNO", "errnoRet": 2 + number}))
            });
            let long = compiled(rules.collect());
            let short = shorten(&long).unwrap();
            let numbers = (0..560).chain(0x3fff_ffff..0x4000_0230).chain([u32::MAX - 1, u32::MAX]);
            for (number, mut words) in numbers.flat_map(|number| arguments.iter().map(move |words| (number, *words))) {
                // x86-64, x86, arm64, and none.
                for architecture in [0xc000_003e, 0x4000_0003, 0xc000_00b7, 0] {
                    (words[0], words[1]) = (number, architecture);
                    prop_assert_eq!(verdict(&short, &words), verdict(&long, &words), "{:x?}", words);
                }
            }
        }
    }
}
