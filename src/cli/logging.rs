//! Where the command's logs and traces go.

use std::io;

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use tracing::Level;
use tracing_subscriber::{EnvFilter, Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt};

use super::{CommandError, terminal::has_colour};
use crate::telemetry::SPANS;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

/// Starts logging and tracing. The guard that it returns exports the last spans when dropped.
pub(super) fn start(format: LogFormat) -> Result<impl Sized, CommandError> {
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| EnvFilter::new(format!("warn,understudy=info,{SPANS}=off")));
    let log = fmt::layer().with_writer(io::stderr).with_target(false);
    let log = if format == LogFormat::Json {
        log.json().flatten_event(true).boxed()
    } else {
        log.with_ansi(has_colour(&io::stderr())).boxed()
    };
    let provider = exporter()?;
    let traces = provider.as_ref().map(|provider| {
        tracing_opentelemetry::layer()
            .with_tracer(provider.tracer("understudy"))
            .with_filter(Targets::new().with_target(SPANS, Level::INFO))
    });
    tracing_subscriber::registry().with(log.with_filter(filter)).with(traces).init();
    Ok(std::mem::DropGuard::new(provider, |provider| drop(provider.map(|provider| provider.shutdown()))))
}

/// OTLP over HTTP, if the standard variables name an endpoint.
fn exporter() -> Result<Option<SdkTracerProvider>, CommandError> {
    let read = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let provider = read("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").or_else(|| read("OTEL_EXPORTER_OTLP_ENDPOINT"));
    let Some(provider) =
        provider.filter(|_| read("OTEL_SDK_DISABLED").is_none_or(|value| !value.eq_ignore_ascii_case("true")))
    else {
        return Ok(None);
    };
    if !provider.starts_with("http://") {
        return Err(CommandError::Usage(
            "the OTLP endpoint must be plain http, as a collector beside the gateway offers".into(),
        ));
    }
    let exporter = opentelemetry_otlp::SpanExporter::builder()
        .with_http()
        .build()
        .map_err(|error| CommandError::Usage(format!("OTLP: {error}")))?;
    let resource =
        Resource::builder().with_service_name(read("OTEL_SERVICE_NAME").unwrap_or("understudy".into())).build();
    Ok(Some(SdkTracerProvider::builder().with_batch_exporter(exporter).with_resource(resource).build()))
}
