//! `weir`: check a policy, choose its limits from real traffic, and serve it to a gateway.

mod import;
mod log;
mod on_call;
mod peak;
mod replay;
mod serve;
mod suggest;
mod text;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use clap::Parser;
use tower_weir::Policy;

use on_call::{Action, Target};

/// Check a tower-weir policy, choose its limits from real traffic, and serve it to a gateway.
#[derive(Parser)]
#[command(name = "weir", version)]
enum Command {
    /// Validate a policy, and say in plain words what each rule allows
    Check {
        /// The policy, in YAML
        policy: PathBuf,
    },
    /// Show what a policy would have done to the requests in access logs
    ///
    /// It runs the real limiters on the logs' own clock, in memory, and never touches Redis.
    #[command(
        after_help = "Example: weir replay policy.yaml access.log access.log.*.gz --chart day.svg"
    )]
    Replay(replay::Options),
    /// Find each client's busiest window in access logs, and suggest a limit
    #[command(after_help = "Example: weir suggest access.log --window 10s")]
    Suggest(suggest::Options),
    /// Print the policy for Kong's or APISIX's rate-limit settings
    ///
    /// It converts Kong's rate-limiting, and APISIX's limit-req, limit-count and limit-conn. What
    /// it cannot honour or has to assume, it names in a comment and on standard error.
    #[command(after_help = "Example: weir import kong.yaml > policy.yaml")]
    Import {
        /// The gateway's configuration, or one plugin's, in YAML or JSON; - for standard input
        file: PathBuf,
    },
    /// Answer a gateway's forward-auth calls from a policy
    #[command(after_help = "Example: weir serve policy.yaml --gateway nginx")]
    Serve(serve::Options),
    /// Show how much of a rule's limits a key has used, on the policy's Redis
    #[command(after_help = "Example: weir usage policy.yaml login 192.0.2.7")]
    Usage(Target),
    /// Refuse a key for a time, on the policy's Redis
    #[command(after_help = "Example: weir block policy.yaml api 192.0.2.7 --for 2h")]
    Block {
        #[command(flatten)]
        target: Target,
        /// How long, unless it is already banned for longer
        #[arg(long = "for", value_name = "TIME", default_value = "1h", value_parser = humantime::parse_duration)]
        duration: Duration,
    },
    /// Forget a key's usage and lift its ban, on the policy's Redis
    #[command(after_help = "Example: weir reset policy.yaml login 192.0.2.7")]
    Reset(Target),
}

fn run(command: Command) -> anyhow::Result<()> {
    let output = match command {
        Command::Check { policy } => text::lines(&Policy::from_file(policy)?.to_string()),
        Command::Replay(options) => replay::run(&options)?,
        Command::Suggest(options) => suggest::run(&options)?,
        Command::Import { file } => import::run(&file)?,
        Command::Serve(options) => serve::run(&options)?,
        Command::Usage(target) => on_call::run(&target, Action::Show)?,
        Command::Block { target, duration } => on_call::run(&target, Action::Block(duration))?,
        Command::Reset(target) => on_call::run(&target, Action::Reset)?,
    };
    match io::stdout().write_all(output.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn main() -> ExitCode {
    let Err(error) = run(Command::parse()) else { return ExitCode::SUCCESS };
    eprint!("weir: {}", text::lines(&format!("{error:#}")));
    ExitCode::FAILURE
}
