//! Tools and output as Rust types.

use schemars::{
    JsonSchema, Schema,
    generate::SchemaSettings,
    transform::{RecursiveTransform, RemoveRefSiblings, ReplaceConstValue},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Complete, Conversation, Reply, checks::structured, conversation::Function};
use crate::{
    types::ToolCall,
    wire::{self, Strictness},
};

/// Keywords that some vendor's strict mode refuses. The model reads them in the description instead.
const DESCRIBED: [&str; 11] = [
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "uniqueItems",
    "format",
];
const MAX_NAME_LENGTH: usize = 64;

/// Vendors want an object at the top, so any other output goes inside one.
#[derive(Deserialize, JsonSchema)]
#[schemars(description = "")]
struct Wrapped<T> {
    value: T,
}

impl Conversation {
    /// Offers the model a tool whose arguments are a `T`, in place of any of the same name.
    ///
    /// The tool's name is the type's in snake case, and its description is the type's doc comment.
    #[must_use]
    pub fn tool<T: JsonSchema>(mut self) -> Self {
        let tool = function::<T>();
        match self.tools.iter_mut().find(|known| known.name == tool.name) {
            Some(known) => *known = tool,
            None => self.tools.push(tool),
        }
        self
    }
}

impl Complete {
    /// Offers the model a tool whose arguments are a `T`, as [`Conversation::tool`] does.
    pub fn typed_tool<T: JsonSchema>(self) -> Self {
        self.function(&function::<T>())
    }

    /// Asks for an answer that is a `T` in JSON, which [`Reply::output`] then reads.
    ///
    /// Any other answer is a failure, as with [`accept`](Self::accept). A reply that calls tools passes.
    pub fn output<T: JsonSchema + DeserializeOwned>(self) -> Self {
        let is_wrapped = !is_object::<T>();
        let schema = if is_wrapped { schema_for::<Wrapped<T>>() } else { schema_for::<T>() };
        let format = json!({"name": name_of::<T>(), "strict": is_strict(&schema), "schema": schema});
        let check = structured(move |json| read::<T>(json, is_wrapped).map(drop).map_err(|error| error.to_string()));
        self.chat_field("response_format", json!({"type": "json_schema", "json_schema": format})).checked_by(check)
    }
}

impl Reply {
    /// The answer to a request that was made with [`Complete::output`].
    pub fn output<T: JsonSchema + DeserializeOwned>(&self) -> serde_json::Result<T> {
        read(self.text(), !is_object::<T>())
    }
}

impl ToolCall {
    /// Whether it calls the tool whose arguments are a `T`.
    pub fn is<T: JsonSchema>(&self) -> bool {
        self.name == name_of::<T>()
    }
}

fn read<T: DeserializeOwned>(json: &str, is_wrapped: bool) -> serde_json::Result<T> {
    if is_wrapped { serde_json::from_str(json).map(|Wrapped { value }| value) } else { serde_json::from_str(json) }
}

fn function<T: JsonSchema>() -> Function {
    let mut parameters = schema_for::<T>();
    let description = parameters.as_object_mut().and_then(|schema| schema.remove("description")).unwrap_or_default();
    // A unit struct is a tool without arguments.
    if parameters["type"] == "null" {
        parameters = json!({"type": "object", "properties": {}, "required": [], "additionalProperties": false});
    }
    let description = description.as_str().unwrap_or_default().into();
    Function { name: name_of::<T>(), description, strict: is_strict(&parameters), parameters }
}

fn name_of<T: JsonSchema>() -> String {
    let name = T::schema_name().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    heck::ToSnakeCase::to_snake_case(&*name).chars().take(MAX_NAME_LENGTH).collect()
}

fn is_object<T: JsonSchema>() -> bool {
    schema_for::<T>()["type"] == "object"
}

fn is_strict(schema: &Value) -> bool {
    wire::allows_schema(&schema.to_string(), Strictness::OpenAi)
}

/// The schema in the form that every vendor's strict mode takes, as far as the type allows.
fn schema_for<T: JsonSchema>() -> Value {
    let mut settings = SchemaSettings::draft2020_12()
        .with_transform(ReplaceConstValue::default())
        .with_transform(RemoveRefSiblings::default())
        .with_transform(RecursiveTransform(fit));
    settings.inline_subschemas = true;
    settings.meta_schema = None;
    settings.into_generator().into_root_schema_for::<T>().to_value()
}

fn fit(schema: &mut Schema) {
    let Some(schema) = schema.as_object_mut() else { return };
    schema.remove("title");
    schema.remove("default");
    if let Some(branches) = schema.remove("oneOf") {
        schema.insert("anyOf".into(), branches);
    }
    // Strict mode has no optional property. An `Option` is one that may be null.
    if let Some(Value::Object(properties)) = schema.get("properties") {
        let names: Vec<_> = properties.keys().cloned().collect();
        schema.insert("required".into(), names.into());
        schema.entry("additionalProperties").or_insert(false.into());
    }
    let limits = DESCRIBED.iter().filter_map(|keyword| Some(format!("{keyword}: {}", schema.remove(*keyword)?)));
    let limits = limits.collect::<Vec<_>>().join(", ");
    if !limits.is_empty() {
        let own = schema.get("description").and_then(Value::as_str).unwrap_or_default();
        schema.insert("description".into(), format!("{own} ({limits})").trim_start().into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Books a trip.
    #[derive(Debug, PartialEq, Deserialize, JsonSchema)]
    struct BookHTTPTrip {
        /// How many travel.
        people: u8,
        note: Option<String>,
        by: Vec<Vehicle>,
    }

    #[derive(Debug, PartialEq, Deserialize, JsonSchema)]
    enum Vehicle {
        /// It is slow.
        Ship,
        Train {
            class: u8,
        },
    }

    #[derive(Debug, PartialEq, Deserialize, JsonSchema)]
    struct Now;

    #[test]
    fn a_type_becomes_a_tool_that_both_strict_modes_take() {
        let tool = function::<BookHTTPTrip>();
        assert_eq!((&*tool.name, &*tool.description, tool.strict), ("book_http_trip", "Books a trip.", true));
        assert_eq!(tool.parameters["required"].as_array().unwrap().len(), 3);
        let people = tool.parameters["properties"]["people"]["description"].as_str().unwrap();
        assert!(people.starts_with("How many travel. (minimum: 0, maximum: 255"), "{people}");
        assert!(wire::allows_schema(&tool.parameters.to_string(), Strictness::Anthropic), "{}", tool.parameters);
    }

    #[test]
    fn a_tool_without_arguments_is_an_empty_object() {
        assert!(function::<Now>().strict);
        for arguments in ["{}", ""] {
            let call = ToolCall { id: "1".into(), name: "now".into(), arguments: arguments.into() };
            assert!(call.is::<Now>() && call.parse::<Now>().is_ok());
        }
    }

    #[test]
    fn a_map_cannot_be_strict_and_a_list_is_wrapped() {
        assert!(!is_strict(&schema_for::<std::collections::BTreeMap<String, u8>>()));
        assert!(!is_object::<Vec<u8>>() && is_strict(&schema_for::<Wrapped<Vec<u8>>>()));
        assert_eq!(read::<Vec<u8>>(r#"{"value": [1]}"#, true).unwrap(), [1]);
    }
}
