//! Device rules compiled to eBPF, which is how cgroup v2 controls access to devices.

use std::os::fd::AsFd;

use anyhow::{Context, Result};
use davit_linux::cgroup::Cgroup;

use crate::plan::devices::{ANY_ACCESS, Rule};
use crate::sys;

// Registers. The kernel passes the request in the first, and takes the verdict from the zeroth.
const VERDICT: u8 = 0;
const REQUEST: u8 = 1;
const KIND: u8 = 2;
/// The kinds of access that no rule has granted yet.
const WANTED: u8 = 3;
const MAJOR: u8 = 4;
const MINOR: u8 = 5;

// Opcodes. All but the load take an immediate operand.
const LOAD: u8 = 0x61;
const MOVE: u8 = 0xb7;
const AND: u8 = 0x57;
const SHIFT_RIGHT: u8 = 0x77;
const SKIP_IF_EQUAL: u8 = 0x15;
const SKIP_IF_DIFFERENT: u8 = 0x55;
const SKIP_IF_ANY_BIT: u8 = 0x45;
const EXIT: u8 = 0x95;

/// Makes the rules binding on the cgroup.
pub fn attach(rules: &[Rule], cgroup: &Cgroup) -> Result<()> {
    let everything = Rule { allow: true, kind: None, major: None, minor: None, access: ANY_ACCESS };
    if rules.iter().rev().take_while(|rule| rule.allow).any(|rule| *rule == everything) {
        return Ok(());
    }
    sys::attach_device_filter(&compile(rules)?, cgroup.as_fd())
        .context("attach the eBPF device filter")
}

/// Walks the rules from last to first, until one denies a wanted access or none is left wanted.
fn compile(rules: &[Rule]) -> Result<Vec<u64>> {
    let load = |register, offset| instruction(LOAD, register, REQUEST, offset, 0);
    let mut program = vec![
        load(KIND, 0),
        operation(AND, KIND, 0, 0xffff),
        load(WANTED, 0),
        operation(SHIFT_RIGHT, WANTED, 0, 16),
        load(MAJOR, 4),
        load(MINOR, 8),
    ];
    // The kernel's verifier is slow, so the rules share two verdicts at the end.
    let mut leaps = Vec::new();
    for rule in rules.iter().rev() {
        let numbers = [(KIND, rule.kind), (MAJOR, rule.major), (MINOR, rule.minor)];
        let mut tests: Vec<_> =
            numbers.into_iter().filter_map(|(register, value)| Some((register, value?))).collect();
        let grants_all = rule.allow && rule.access == ANY_ACCESS;
        let (step, leap) = match tests.pop_if(|_| grants_all) {
            Some((register, value)) => (None, (SKIP_IF_EQUAL, register, value)),
            None if rule.allow => {
                let grant = operation(AND, WANTED, 0, ANY_ACCESS & !rule.access);
                (Some(grant), (SKIP_IF_EQUAL, WANTED, 0))
            }
            None => (None, (SKIP_IF_ANY_BIT, WANTED, rule.access)),
        };
        let last = program.len() + tests.len() + step.iter().len();
        for (register, value) in tests {
            let skip = (last - program.len()).try_into()?;
            program.push(operation(SKIP_IF_DIFFERENT, register, skip, value));
        }
        program.extend(step.into_iter().chain([0]));
        leaps.push((last, leap, rule.allow));
    }
    for (index, (opcode, register, operand), allow) in leaps {
        let skip = program.len() - index - 1 + if allow { 2 } else { 0 };
        let skip = skip.try_into().context("there are too many device rules")?;
        program[index] = operation(opcode, register, skip, operand);
    }
    program.extend([verdict(false), verdict(true)].concat());
    Ok(program)
}

fn verdict(allow: bool) -> [u64; 2] {
    [operation(MOVE, VERDICT, 0, allow.into()), operation(EXIT, 0, 0, 0)]
}

fn operation(opcode: u8, register: u8, skip: i16, operand: u32) -> u64 {
    instruction(opcode, register, 0, skip, operand)
}

pub fn instruction(opcode: u8, target: u8, source: u8, offset: i16, operand: u32) -> u64 {
    let registers =
        if cfg!(target_endian = "little") { source << 4 | target } else { target << 4 | source };
    let ([a, b], [c, d, e, f]) = (offset.to_ne_bytes(), operand.to_ne_bytes());
    u64::from_ne_bytes([opcode, registers, a, b, c, d, e, f])
}
