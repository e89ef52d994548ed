//! The command line: `args` has its grammar, and each command a module. The commands are only
//! clients of the daemon's socket, apart from `doctor`'s checks of the host.

mod args;
mod attach;
mod checkpoint;
mod config;
mod cp;
mod daemon;
mod debug;
mod df;
mod doctor;
mod exec;
mod find;
mod grammar;
mod image;
mod inspect;
mod logs;
mod migrate;
mod output;
mod pod;
mod progress;
mod ps;
mod run;
mod session;
mod top;
mod trace;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use davit_image::Role;

use self::args::{Cli, Command, Endpoint, HelperRole, Operation};
use crate::config::Sources;

/// `serve` is the daemon, which is no part of this module.
pub fn main(serve: fn(&Sources) -> Result<()>) -> ExitCode {
    let Cli { endpoint, command } = grammar::parse();
    // These pass on another's exit code, for which theirs must not be taken.
    let failure = match command {
        Command::Operate(Operation::Run(_) | Operation::Exec(_) | Operation::Debug(_)) => {
            crate::fault::FAILED
        }
        _ => 1,
    };
    let outcome = match command {
        Command::Serve(settings) => serve(&Sources(settings)).map(|()| 0),
        Command::Operate(operation) => operate(operation, &endpoint),
        Command::Helper { role, dir } => help(role, &dir).map(|()| 0),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        if error.is::<output::ReaderLeft>() {
            return output::ReaderLeft::CODE;
        }
        output::complain(error);
        failure
    }))
}

fn help(role: HelperRole, dir: &Path) -> Result<()> {
    let role = match role {
        HelperRole::Gate => Role::Gate,
        HelperRole::Fetcher => Role::Fetcher,
    };
    Ok(davit_image::run_helper(role, dir)?)
}

/// Runs one of the operator's commands, and returns its exit code.
fn operate(operation: Operation, endpoint: &Endpoint) -> Result<u8> {
    let executor = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = executor.block_on(async {
        match operation {
            Operation::Run(options) => return run::run(options, endpoint).await,
            Operation::Doctor(options) => return doctor::run(options, endpoint).await,
            Operation::Migrate(options) => return migrate::run(options, endpoint).await,
            Operation::Config(command) => config::run(command, endpoint).await?,
            Operation::Df { json } => df::run(json, endpoint.connect().await?).await?,
            Operation::Image(command) => image::run(command, endpoint.connect().await?).await?,
            Operation::Pod(command) => pod::run(command, endpoint.connect().await?).await?,
            Operation::Trace { name, json } => {
                trace::run(name, json, endpoint.connect().await?).await?
            }
            Operation::Exec(options) => return exec::run(options, endpoint.connect().await?).await,
            Operation::Debug(options) => {
                return debug::run(options, endpoint.connect().await?).await;
            }
            Operation::Ps(options) => ps::run(options, endpoint.connect().await?).await?,
            Operation::Logs(options) => logs::run(options, endpoint).await?,
            Operation::Cp(options) => return cp::run(options, endpoint.connect().await?).await,
            Operation::Inspect(options) => inspect::run(options, endpoint.connect().await?).await?,
            Operation::Top(options) => top::run(options, endpoint.connect().await?).await?,
            Operation::Completion { shell } => grammar::print_completions(shell)?,
        }
        Ok(0)
    });
    // A thread may still be waiting for standard input.
    executor.shutdown_background();
    outcome
}
