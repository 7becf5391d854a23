//! Checks that make a wrong answer a failure.

use std::sync::Arc;

use super::Reply;
use crate::types::{Delivery, Failure, Verdict, one_line};

/// Gives the failure that an unusable reply is.
pub(crate) type Check = Arc<dyn Fn(&Reply) -> Result<(), Failure> + Send + Sync>;

const NOT_ACCEPTED: &str = "the answer was not accepted";

pub(super) fn accepted_by(is_usable: impl Fn(&Reply) -> bool + Send + Sync + 'static) -> Check {
    Arc::new(move |reply| is_usable(reply).ok_or_else(|| unusable(reply)))
}

/// The reply's text must pass `read`, unless the model is still calling tools.
#[cfg(any(feature = "schemars", feature = "jsonschema"))]
pub(super) fn structured(read: impl Fn(&str) -> Result<(), String> + Send + Sync + 'static) -> Check {
    Arc::new(move |reply| {
        if !reply.tool_calls().is_empty() {
            return Ok(());
        }
        read(reply.text()).map_err(|why| {
            let mut failure = unusable(reply);
            failure.said = failure.said.take().or(Some(one_line(&why)));
            failure
        })
    })
}

/// An answer that was cut off by the request's own cap, or refused, says nothing against its model.
fn unusable(reply: &Reply) -> Failure {
    let why = match reply.finish_reason() {
        Some(crate::FinishReason::Length) => "it reached the output cap",
        Some(crate::FinishReason::ContentFilter) => "a filter stopped it",
        _ if reply.refusal().is_some() => "the model refused",
        _ => return Failure::fault(NOT_ACCEPTED),
    };
    let mut failure = Failure::new(Verdict::CannotServe, Delivery::Sent, NOT_ACCEPTED);
    failure.said = Some(one_line(why));
    failure
}

/// The check that a request's own format asks for: valid JSON, which fits the schema if there is one.
#[cfg(feature = "jsonschema")]
pub(crate) fn of_format(request: &crate::wire::Request) -> Result<Option<Check>, crate::Error> {
    use serde_json::Value;

    /// Compiling a schema takes the Router's time.
    const MAX_SCHEMA_SIZE: usize = 128 << 10;

    let Some(format) = request.output_format() else { return Ok(None) };
    let definition = format.child("json_schema").unwrap_or(format);
    let invalid =
        |why: &str| crate::Error::invalid(format!("the output's JSON schema cannot be checked: {}", one_line(why)));
    let text = definition.raw("schema").unwrap_or(b"true");
    (text.len() <= MAX_SCHEMA_SIZE).ok_or_else(|| invalid("it is larger than 128 KiB"))?;
    let schema: Value = serde_json::from_slice(text).map_err(|error| invalid(&error.to_string()))?;
    // Nothing is fetched for a `$ref`, and no pattern can backtrack.
    let options = jsonschema::options().offline().with_pattern_options(jsonschema::PatternOptions::regex());
    let validator = options.build(&schema).map_err(|error| invalid(&error.to_string()))?;
    Ok(Some(structured(move |text| {
        let answer: Value = serde_json::from_str(text).map_err(|error| format!("it is not JSON: {error}"))?;
        validator.validate(&answer).map_err(|error| error.to_string())
    })))
}

/// The settings refuse `validate_output` without the feature.
#[cfg(not(feature = "jsonschema"))]
pub(crate) fn of_format(_: &crate::wire::Request) -> Result<Option<Check>, crate::Error> {
    Ok(None)
}
