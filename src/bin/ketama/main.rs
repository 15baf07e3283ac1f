//! `ketama`: shows what a fleet file does, and what a change to it will do, before it ships.

mod allocator;
mod args;
mod chart;
mod diff;
mod import;
mod input;
mod inspect;
mod keys;
mod output;
mod plan;
mod route;
mod traffic;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use args::{Args, Command};
use clap::{CommandFactory, Parser};
use output::CheckFailed;

fn main() -> ExitCode {
    let Err(error) = run(Args::parse()) else { return ExitCode::SUCCESS };
    if error.downcast_ref().is_some_and(output::is_broken_pipe) {
        return ExitCode::SUCCESS;
    }
    output::warn(format_args!("error: {error:#}"));
    ExitCode::from(if error.is::<CheckFailed>() { 1 } else { 2 })
}

fn run(Args { command, json }: Args) -> anyhow::Result<()> {
    let out = &mut BufWriter::with_capacity(1 << 16, io::stdout().lock());
    match command {
        Command::Route(args) => route::run(&args, json, out),
        Command::Inspect(args) => inspect::run(&args, json, out),
        Command::Diff(args) => diff::run(&args, json, out),
        Command::Plan(args) => plan::run(&args, json, out),
        Command::Import(args) => import::run(&args, json, out),
        Command::Completions { shell } => {
            // `generate` panics on a write error such as a broken pipe, so it writes to a buffer.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "ketama", &mut script);
            out.write_all(&script)?;
            Ok(out.flush()?)
        }
    }
}
