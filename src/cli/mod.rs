//! The `understudy` command. Results go to stdout, and everything else to stderr.

mod batch;
mod check;
mod demo;
mod report;
mod serve;
mod settings;
mod terminal;

use std::{io, process::ExitCode};

use clap::{Parser, Subcommand};

use self::settings::SettingsFile;
use crate::{ConfigError, gateway::GatewayError};

#[derive(Parser)]
#[command(
    name = "understudy",
    version,
    about = "Keeps LLM calls answered while providers fail, throttle or hang",
    after_help = "Exit status: 0 on success, 1 on a failure at run time, 2 on a mistake in the arguments or the settings."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the HTTP gateway until SIGTERM or Ctrl-C
    Serve(SettingsFile),
    /// Answer a file of requests within the limits; run it again to resume
    Batch(batch::Arguments),
    /// Try every provider and model with a few tiny real calls, which cost a few tokens each
    Check(SettingsFile),
    /// Watch failover at work against fake providers; needs no key and no network
    Demo,
    /// Show what the ledger has recorded, by day, provider and model
    Report {
        #[command(flatten)]
        settings: SettingsFile,
        /// Print JSON in place of a table
        #[arg(long)]
        json: bool,
    },
}

/// Why a command failed.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Settings(#[from] ConfigError),
    #[error(transparent)]
    Gateway(#[from] GatewayError),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Request(#[from] crate::Error),
    /// A mistake in an argument, or in a file that one names.
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Other(String),
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    let result = match Arguments::parse().command {
        Command::Serve(settings) => block_on(serve::run(&settings)),
        Command::Batch(arguments) => block_on(batch::run(&arguments)),
        Command::Check(settings) => block_on(check::run(&settings)),
        Command::Demo => block_on(demo::run()),
        Command::Report { settings, json } => report::run(&settings, json),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("error: {failure}");
            let is_mistake =
                matches!(failure, Failure::Settings(_) | Failure::Usage(_) | Failure::Gateway(GatewayError::Config(_)));
            ExitCode::from(if is_mistake { 2 } else { 1 })
        }
    }
}

fn block_on<T>(command: impl Future<Output = T>) -> T {
    actix_rt::System::new().block_on(command)
}
