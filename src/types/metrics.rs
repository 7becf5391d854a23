//! Metrics as data, for an application's own registry.

use std::fmt;

/// Every metric. It prints in Prometheus's text format.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Metrics {
    /// One for each metric's name.
    pub families: Vec<MetricFamily>,
}

/// One metric, with a sample for each set of labels.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MetricFamily {
    /// Such as `understudy_requests_total`.
    pub name: String,
    /// Its type.
    pub kind: MetricKind,
    /// What it measures.
    pub help: &'static str,
    /// Its present values.
    pub samples: Vec<MetricSample>,
}

/// A metric's type, as Prometheus defines them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MetricKind {
    /// It only grows.
    Counter,
    /// It goes up and down.
    Gauge,
    /// Its samples end in `_bucket`, `_sum` and `_count`.
    Histogram,
}

/// One value of a metric.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MetricSample {
    /// What follows the family's name; empty except in a histogram.
    pub suffix: &'static str,
    /// Names and values. A value is a word of ours or a provider's name, so none needs escaping.
    pub labels: Vec<(&'static str, String)>,
    /// The value.
    pub value: f64,
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for MetricFamily { name, kind, help, samples } in &self.families {
            let kind = match kind {
                MetricKind::Counter => "counter",
                MetricKind::Gauge => "gauge",
                MetricKind::Histogram => "histogram",
            };
            writeln!(f, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
            for MetricSample { suffix, labels, value } in samples {
                let labels: Vec<_> = labels.iter().map(|(name, value)| format!("{name}=\"{value}\"")).collect();
                if labels.is_empty() {
                    writeln!(f, "{name}{suffix} {value}")?;
                } else {
                    writeln!(f, "{name}{suffix}{{{}}} {value}", labels.join(","))?;
                }
            }
        }
        Ok(())
    }
}
