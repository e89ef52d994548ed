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
const SKIP: u8 = 0x05;
const SKIP_IF_DIFFERENT: u8 = 0x55;
const SKIP_IF_ANY_BIT: u8 = 0x45;
const EXIT: u8 = 0x95;

/// Makes the rules binding on the cgroup.
pub fn attach(rules: &[Rule], cgroup: &Cgroup) -> Result<()> {
    let everything = Rule { allow: true, kind: None, major: None, minor: None, access: ANY_ACCESS };
    if rules.iter().rev().take_while(|rule| rule.allow).any(|rule| *rule == everything) {
        return Ok(());
    }
    sys::attach_device_filter(&compile(rules), cgroup.as_fd())
        .context("attach the eBPF device filter")
}

/// Walks the rules from last to first, until one denies a wanted access or none is left wanted.
fn compile(rules: &[Rule]) -> Vec<u64> {
    let load = |register, offset| instruction(LOAD, register, REQUEST, offset, 0);
    let mut program = vec![
        load(KIND, 0),
        operation(AND, KIND, 0, 0xffff),
        load(WANTED, 0),
        operation(SHIFT_RIGHT, WANTED, 0, 16),
        load(MAJOR, 4),
        load(MINOR, 8),
    ];
    for rule in rules.iter().rev() {
        let mut block = if rule.allow {
            vec![
                operation(AND, WANTED, 0, ANY_ACCESS & !rule.access),
                operation(SKIP_IF_DIFFERENT, WANTED, 2, 0),
            ]
        } else {
            vec![operation(SKIP_IF_ANY_BIT, WANTED, 1, rule.access), operation(SKIP, 0, 2, 0)]
        };
        block.extend(verdict(rule.allow));
        let mut length = 4;
        for (register, value) in [(MINOR, rule.minor), (MAJOR, rule.major), (KIND, rule.kind)] {
            if let Some(value) = value {
                block.insert(0, operation(SKIP_IF_DIFFERENT, register, length, value));
                length += 1;
            }
        }
        program.extend(block);
    }
    program.extend(verdict(false));
    program
}

fn verdict(allow: bool) -> [u64; 2] {
    [operation(MOVE, VERDICT, 0, allow.into()), operation(EXIT, 0, 0, 0)]
}

fn operation(opcode: u8, register: u8, skip: u16, operand: u32) -> u64 {
    instruction(opcode, register, 0, skip, operand)
}

fn instruction(opcode: u8, target: u8, source: u8, offset: u16, operand: u32) -> u64 {
    let registers =
        if cfg!(target_endian = "little") { source << 4 | target } else { target << 4 | source };
    let ([a, b], [c, d, e, f]) = (offset.to_ne_bytes(), operand.to_ne_bytes());
    u64::from_ne_bytes([opcode, registers, a, b, c, d, e, f])
}
