//! The `understudy` command. Results go to stdout, and everything else to stderr.

mod ask;
pub(crate) mod batch;
mod check;
mod demo;
mod fetch;
mod init;
mod logging;
mod report;
mod serve;
mod settings;
mod status;
mod terminal;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand};
use schemars::transform::{RecursiveTransform, Transform};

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
    /// Run the HTTP gateway until SIGTERM or Ctrl-C; SIGHUP reloads the settings
    Serve {
        #[command(flatten)]
        settings: SettingsFile,
        /// How to write the log, whose level RUST_LOG sets
        #[arg(long, value_name = "FORMAT", default_value = "text")]
        log_format: logging::LogFormat,
    },
    /// Write a first settings file from the keys in the environment and the local servers named
    Init {
        /// Local servers, best first, such as http://localhost:8080/v1
        servers: Vec<String>,
        #[command(flatten)]
        settings: SettingsFile,
    },
    /// Stream the answer to one question, and say who gave it
    Ask {
        question: String,
        /// The route; by default `chat`, or else the first
        #[arg(long, short)]
        model: Option<String>,
        #[command(flatten)]
        settings: SettingsFile,
    },
    /// Show the providers of a running gateway
    Status(status::Arguments),
    /// Answer a file of requests within the limits; run it again to resume
    Batch(batch::Arguments),
    /// Try every route with a few small real calls, and show which providers can stand in
    Check(check::Arguments),
    /// Watch failover at work against fake providers; needs no key and no network
    Demo {
        /// Keep it running behind the status page, with buttons that break and mend each provider
        #[arg(long, value_name = "PORT", num_args = 0..=1, default_missing_value = "4000")]
        serve: Option<u16>,
    },
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the settings file's JSON Schema, for editors
    Schema,
    /// Show what the ledger has recorded, by day, provider and model
    Report(report::Arguments),
}

/// Why a command failed.
#[derive(Debug, thiserror::Error)]
enum CommandError {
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
        Command::Serve { settings, log_format } => {
            logging::start(log_format).and_then(|_tracing| block_on(serve::run(&settings)))
        }
        Command::Init { servers, settings } => block_on(init::run(&settings, &servers)),
        Command::Ask { question, model, settings } => block_on(ask::run(&settings, &question, model.as_deref())),
        Command::Status(arguments) => block_on(status::run(&arguments)),
        Command::Completions { shell } => print_completions(shell),
        Command::Schema => print_schema(),
        Command::Demo { serve: Some(port) } => block_on(demo::serve(port)),
        Command::Batch(arguments) => block_on(batch::run(&arguments)),
        Command::Check(arguments) => block_on(check::run(&arguments)),
        Command::Demo { serve: None } => block_on(demo::run()),
        Command::Report(arguments) => report::run(&arguments),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(CommandError::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("error: {failure}");
            let is_mistake = matches!(
                failure,
                CommandError::Settings(_) | CommandError::Usage(_) | CommandError::Gateway(GatewayError::Config(_))
            );
            ExitCode::from(if is_mistake { 2 } else { 1 })
        }
    }
}

fn print_completions(shell: clap_complete::Shell) -> Result<(), CommandError> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "understudy", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

fn print_schema() -> Result<(), CommandError> {
    let mut schema = schemars::schema_for!(crate::Config);
    // Defaults would be shown as Rust holds them, and not as the file has them.
    RecursiveTransform(|schema: &mut schemars::Schema| drop(schema.remove("default"))).transform(&mut schema);
    Ok(writeln!(io::stdout(), "{:#}", schema.as_value())?)
}

fn block_on<T>(command: impl Future<Output = T>) -> T {
    actix_rt::System::new().block_on(command)
}
