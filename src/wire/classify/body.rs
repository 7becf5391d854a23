//! Finds the message and the codes in an error, whatever its shape and however often it has been wrapped.

use serde_json::Value;

/// Routers and clouds wrap their upstream's error, and may themselves be wrapped.
const MAX_WRAPPINGS: usize = 3;

pub(super) struct ErrorBody<'a> {
    /// The outermost error object.
    pub error: &'a Value,
    /// The messages of all layers, the outermost first.
    pub message: String,
    pub codes: Vec<String>,
    /// The field of the request that it is about.
    pub param: Option<String>,
}

impl<'a> ErrorBody<'a> {
    /// `tree` is `text` as JSON, or null.
    pub fn read(tree: &'a Value, text: &str) -> Self {
        let mut body = Self::outermost(tree, text);
        let mut wrapped = body.wrapped();
        for _ in 0..MAX_WRAPPINGS {
            let Some((tree, text)) = wrapped else { break };
            let inner = ErrorBody::outermost(&tree, &text);
            if !body.message.contains(&inner.message) {
                body.message = format!("{}: {}", body.message, inner.message);
            }
            wrapped = inner.wrapped();
            body.codes.extend(inner.codes);
            body.param = body.param.or(inner.param);
        }
        body
    }

    fn outermost(tree: &'a Value, text: &str) -> Self {
        let root = tree.get(0).unwrap_or(tree);
        let places = [&root["error"], &root["choices"][0]["error"], &root["response"]["error"]];
        let error = places.into_iter().find(|error| error.is_object()).unwrap_or(root);
        let messages =
            [&error["message"], &error["Message"], &root["error"], &root["detail"], &root["x_groq"]["error"]];
        // A page from a proxy explains nothing, and neither does a broken answer.
        let is_answer = ["choices", "output", "content", "delta", "response"].iter().any(|key| root.get(key).is_some());
        let message = match messages.into_iter().find(|message| !message.is_null()) {
            Some(Value::String(message)) => message.clone(),
            Some(other) => other.to_string(),
            None if is_answer || text.trim_start().starts_with('<') => String::new(),
            None => text.to_string(),
        };
        let codes = [
            &error["code"],
            &error["type"],
            &error["status"],
            &error["details"]["error_code"],
            &error["metadata"]["error_type"],
            &error["metadata"]["limit_source"],
            &error["availability"]["code"],
            &error["innererror"]["code"],
            &error["inner_error"]["code"],
        ];
        let as_text = |code: &Value| code.as_str().map(String::from).or_else(|| Some(code.as_u64()?.to_string()));
        let param = error["param"].as_str().map(String::from);
        Self { error, message, codes: codes.into_iter().filter_map(as_text).collect(), param }
    }

    /// The upstream's error: in OpenRouter's `metadata.raw`, or as JSON anywhere in the message.
    fn wrapped(&self) -> Option<(Value, String)> {
        match &self.error["metadata"]["raw"] {
            Value::String(raw) => Some((serde_json::from_str(raw).unwrap_or_default(), raw.clone())),
            Value::Null => {
                let message = self.error["message"].as_str()?;
                let json = &message[message.find('{')?..];
                let tree: Value = serde_json::Deserializer::from_str(json).into_iter().next()?.ok()?;
                // Any other object is likelier a part of the request that the message quotes.
                tree.get("error").is_some().then(|| (tree, String::new()))
            }
            raw => Some((raw.clone(), String::new())),
        }
    }
}
