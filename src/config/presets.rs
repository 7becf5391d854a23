//! What is particular to each known vendor, as data. Any other OpenAI-compatible service needs only a URL.

use super::{BaseUrl, Cloud};
use crate::types::Protocol;

#[derive(Debug)]
pub(crate) struct Preset {
    pub name: &'static str,
    /// Empty where it depends on the account. At AWS `REGION` is filled in. At Google Cloud it is the end of the path.
    pub url: &'static str,
    /// What a URL's host and port begin and end with, for this preset to be implied.
    pub hosts: &'static [(&'static str, &'static str)],
    pub key_env: Option<&'static str>,
    /// The cloud whose usual credentials are used if that variable is not set.
    pub cloud: Option<Cloud>,
    pub protocol: Protocol,
    pub envelope: Envelope,
    /// The header for a key, if it is not `Authorization`.
    pub key_header: Option<&'static str>,
    /// The same, for Messages.
    pub messages_key_header: Option<&'static str>,
    /// A free GET that shows whether the provider can be reached.
    pub ping: Option<&'static str>,
    /// The fields that make a probe as cheap as the vendor allows.
    pub probe: &'static str,
    /// It runs on the user's own machines: no list price applies, and no proxy is wanted.
    pub is_local: bool,
    pub detect_stalls: bool,
    pub has_embeddings: bool,
    pub responses: ResponsesSupport,
    pub turn_order: TurnOrder,
    // The rest is its dialect of Chat Completions.
    /// The one name for the output cap that it heeds, if it does not heed both.
    pub cap: Option<&'static str>,
    pub takes_developer_role: bool,
    pub takes_stream_options: bool,
    /// Its reasoning models reject sampling fields, and its others reject `reasoning_effort`.
    pub has_gpt_rules: bool,
    /// Hints that it rejects, which are left out.
    pub leaves_out: &'static [&'static str],
    pub renames: &'static [(&'static str, &'static str)],
    /// What it cannot honour, and might not even refuse.
    pub lacks: &'static [Feature],
    pub tool_ids: ToolIds,
    pub reasoning: Reasoning,
    /// Earlier tool calls must carry its `thought_signature`.
    pub signs_tool_calls: bool,
}

impl Preset {
    /// Whether it is a hosted vendor, at which an idle model costs nothing and a probe next to nothing.
    pub fn is_billed_by_token(&self) -> bool {
        self.key_env.is_some() || self.cloud.is_some()
    }

    /// Whether one of OpenAI's models reasons, going by its name; `None` for any other model.
    pub fn model_reasons(&self, model: &str) -> Option<bool> {
        let number_after = |prefix: &str| {
            let digits = model.strip_prefix(prefix)?.split(|c: char| !c.is_ascii_digit()).next()?;
            digits.parse::<u32>().ok().filter(|_| self.has_gpt_rules)
        };
        // Azure writes GPT-3.5 as `gpt-35`.
        number_after("o").map(|_| true).or(number_after("gpt-").map(|version| (5..30).contains(&version)))
    }

    /// The vendor's name in OpenTelemetry's conventions.
    pub fn otel_name(&self) -> Option<&'static str> {
        match self.name {
            "" => None,
            "azure" => Some("azure.ai.openai"),
            "gemini" => Some("gcp.gemini"),
            "bedrock" | "bedrock-anthropic" => Some("aws.bedrock"),
            "vertex-anthropic" | "vertex-gemini" => Some("gcp.vertex_ai"),
            "xai" => Some("x_ai"),
            name => Some(name),
        }
    }
}

/// Where a request names its model, its version of the API and whether it streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Envelope {
    /// Where its protocol has them.
    Plain,
    /// Bedrock's `InvokeModel`.
    BedrockInvoke,
    /// Vertex's `rawPredict`.
    VertexPredict,
    /// As usual, but the model's name begins with its publisher.
    VertexOpenAi,
}

/// Something that a request may need, and that changes its meaning if ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Feature {
    Choices,
    JsonMode,
    JsonSchema,
    ForcedTool,
    Logprobs,
    LogitBias,
    Audio,
    Files,
    ImageLinks,
}

/// How much of OpenAI's Responses a vendor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ResponsesSupport {
    None,
    /// Text and functions. It may ignore other tools and `previous_response_id` without an error.
    Basic,
    Full,
}

/// The orders of turns that a vendor accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TurnOrder {
    Free,
    /// A system turn only at the start, as many chat templates demand.
    SystemFirst,
    /// That, and the assistant's turn after every user's or tool's.
    Alternating,
}

/// The tool-call ids that a vendor accepts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ToolIds {
    #[default]
    Any,
    UpTo40,
    UpTo64,
    NineAlphanumerics,
    WordCharacters,
}

/// What a vendor wants of `reasoning_content` in earlier turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reasoning {
    Tolerated,
    Rejected,
    RequiredWithToolCalls,
}

/// A provider that we know nothing about gets each request as it came.
pub(crate) const UNKNOWN: Preset = Preset {
    name: "",
    url: "",
    hosts: &[],
    key_env: None,
    cloud: None,
    protocol: Protocol::OpenAi,
    envelope: Envelope::Plain,
    key_header: None,
    messages_key_header: Some("x-api-key"),
    ping: Some("/models"),
    // The lowest cap that reasoning models accept.
    probe: r#""max_tokens":16"#,
    is_local: false,
    detect_stalls: true,
    has_embeddings: true,
    responses: ResponsesSupport::Full,
    turn_order: TurnOrder::Free,
    cap: None,
    takes_developer_role: true,
    takes_stream_options: true,
    has_gpt_rules: false,
    leaves_out: &[],
    renames: &[],
    lacks: &[],
    tool_ids: ToolIds::Any,
    reasoning: Reasoning::Tolerated,
    signs_tool_calls: false,
};

/// A provider that is the application's own code gets Chat Completions, and no ping.
pub(super) const CUSTOM: Preset =
    Preset { ping: None, is_local: true, has_embeddings: false, responses: ResponsesSupport::None, ..UNKNOWN };

const OPENAI: Preset = Preset {
    name: "openai",
    url: "https://api.openai.com/v1",
    hosts: &[("api.openai.com", ""), ("", ".api.openai.com")],
    key_env: Some("OPENAI_API_KEY"),
    cap: Some("max_completion_tokens"),
    has_gpt_rules: true,
    leaves_out: &["top_k", "cache_control"],
    tool_ids: ToolIds::UpTo40,
    reasoning: Reasoning::Rejected,
    ..UNKNOWN
};

/// What most vendors other than OpenAI have in common.
const COMPATIBLE: Preset = Preset {
    probe: r#""max_tokens":1"#,
    cap: Some("max_tokens"),
    takes_developer_role: false,
    responses: ResponsesSupport::None,
    ..UNKNOWN
};

const LOCAL: Preset = Preset {
    is_local: true,
    messages_key_header: None,
    responses: ResponsesSupport::Basic,
    turn_order: TurnOrder::SystemFirst,
    ..COMPATIBLE
};

/// Its dialect is that of the compatibility layer, for those who set `protocol = "openai"`.
const ANTHROPIC: Preset = Preset {
    name: "anthropic",
    url: "https://api.anthropic.com/v1",
    hosts: &[("api.anthropic.com", "")],
    key_env: Some("ANTHROPIC_API_KEY"),
    protocol: Protocol::Anthropic,
    has_embeddings: false,
    lacks: &[
        Feature::Choices,
        Feature::JsonMode,
        Feature::JsonSchema,
        Feature::Logprobs,
        Feature::LogitBias,
        Feature::Audio,
        Feature::Files,
    ],
    tool_ids: ToolIds::WordCharacters,
    ..COMPATIBLE
};

const GEMINI: Preset = Preset {
    name: "gemini",
    url: "https://generativelanguage.googleapis.com/v1beta/openai",
    hosts: &[("generativelanguage.googleapis.com", "")],
    key_env: Some("GEMINI_API_KEY"),
    leaves_out: &[
        "store",
        "metadata",
        "seed",
        "frequency_penalty",
        "prompt_cache_key",
        "safety_identifier",
        "verbosity",
        "prediction",
    ],
    lacks: &[Feature::Logprobs, Feature::LogitBias],
    signs_tool_calls: true,
    turn_order: TurnOrder::SystemFirst,
    ..COMPATIBLE
};

#[rustfmt::skip]
pub(crate) const PRESETS: &[Preset] = &[
    OPENAI,
    Preset {
        name: "azure", url: "",
        hosts: &[("", ".openai.azure.com"), ("", ".services.ai.azure.com"), ("", ".cognitiveservices.azure.com"),
            ("", ".api.cognitive.microsoft.com"), ("", ".openai.azure.us"), ("", ".openai.azure.cn")],
        key_env: Some("AZURE_OPENAI_API_KEY"), key_header: Some("api-key"), cloud: Some(Cloud::Azure),
        ..OPENAI
    },
    ANTHROPIC,
    GEMINI,
    Preset {
        name: "deepseek", url: "https://api.deepseek.com", hosts: &[("api.deepseek.com", "")],
        key_env: Some("DEEPSEEK_API_KEY"), probe: r#""max_tokens":1,"thinking":{"type":"disabled"}"#,
        has_embeddings: false, lacks: &[Feature::JsonSchema], reasoning: Reasoning::RequiredWithToolCalls,
        ..COMPATIBLE
    },
    Preset {
        name: "openrouter", url: "https://openrouter.ai/api/v1", hosts: &[("openrouter.ai", "")],
        key_env: Some("OPENROUTER_API_KEY"), ping: Some("/key"), probe: UNKNOWN.probe,
        responses: ResponsesSupport::Basic, messages_key_header: None,
        ..COMPATIBLE
    },
    Preset {
        name: "groq", url: "https://api.groq.com/openai/v1", hosts: &[("api.groq.com", "")],
        key_env: Some("GROQ_API_KEY"), has_embeddings: false, responses: ResponsesSupport::Basic,
        lacks: &[Feature::Choices], reasoning: Reasoning::Rejected,
        ..COMPATIBLE
    },
    Preset {
        name: "mistral", url: "https://api.mistral.ai/v1", hosts: &[("api.mistral.ai", "")],
        key_env: Some("MISTRAL_API_KEY"), takes_stream_options: false,
        leaves_out: &["user", "store", "safety_identifier", "verbosity"], renames: &[("seed", "random_seed")],
        lacks: &[Feature::Logprobs, Feature::LogitBias], tool_ids: ToolIds::NineAlphanumerics,
        reasoning: Reasoning::Rejected, turn_order: TurnOrder::Alternating,
        ..COMPATIBLE
    },
    Preset {
        name: "xai", url: "https://api.x.ai/v1", hosts: &[("api.x.ai", "")], key_env: Some("XAI_API_KEY"),
        responses: ResponsesSupport::Basic,
        ..COMPATIBLE
    },
    Preset {
        name: "bedrock", url: "https://bedrock-mantle.REGION.api.aws/openai/v1", cloud: Some(Cloud::Aws),
        hosts: &[("bedrock-runtime.", ".amazonaws.com"), ("bedrock-mantle.", ".api.aws")],
        key_env: Some("AWS_BEARER_TOKEN_BEDROCK"), ping: None, probe: UNKNOWN.probe, cap: OPENAI.cap,
        has_embeddings: false, responses: ResponsesSupport::Basic,
        ..COMPATIBLE
    },
    Preset {
        name: "bedrock-anthropic", url: "https://bedrock-runtime.REGION.amazonaws.com", hosts: &[],
        key_env: Some("AWS_BEARER_TOKEN_BEDROCK"), cloud: Some(Cloud::Aws), envelope: Envelope::BedrockInvoke,
        messages_key_header: None, ping: None,
        ..ANTHROPIC
    },
    Preset {
        name: "vertex-anthropic", url: "/publishers/anthropic", hosts: &[], key_env: None, cloud: Some(Cloud::Gcp),
        envelope: Envelope::VertexPredict, messages_key_header: None, ping: None,
        ..ANTHROPIC
    },
    Preset {
        name: "vertex-gemini", url: "/endpoints/openapi", hosts: &[], key_env: None, cloud: Some(Cloud::Gcp),
        envelope: Envelope::VertexOpenAi, has_embeddings: false, ping: None,
        ..GEMINI
    },
    Preset { name: "vllm", url: "http://localhost:8000/v1", ..LOCAL },
    // These two queue a probe behind running generations, so a busy one would look stalled.
    Preset { name: "llama.cpp", url: "http://localhost:8080/v1", detect_stalls: false, ..LOCAL },
    Preset {
        name: "ollama", url: "http://localhost:11434/v1", hosts: &[("", ":11434")], detect_stalls: false,
        lacks: &[Feature::Choices, Feature::ForcedTool, Feature::ImageLinks],
        ..LOCAL
    },
];

/// The preset that a URL implies.
pub(super) fn for_url(url: &BaseUrl) -> &'static Preset {
    let authority = url.authority.trim_end_matches(":443");
    let is_at = |(start, end): &(&str, &str)| match *end {
        "" => authority == *start,
        end => authority.starts_with(start) && authority.ends_with(end),
    };
    PRESETS.iter().find(|preset| preset.hosts.iter().any(is_at)).unwrap_or(&UNKNOWN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_vendors_own_host_implies_its_preset() {
        for (url, name) in [
            ("https://eu.api.openai.com:443/v1", "openai"),
            ("https://api.openai.com.elsewhere.test/v1", ""),
            ("https://mine.openai.azure.com/openai/v1", "azure"),
            ("https://mine.cognitiveservices.azure.com/openai/v1", "azure"),
            ("https://bedrock-runtime.eu-west-1.amazonaws.com/openai/v1", "bedrock"),
            ("https://mine.execute-api.amazonaws.com/v1", ""),
            ("http://gpu-box:11434/v1", "ollama"),
            ("http://localhost:8080/v1", ""),
        ] {
            assert_eq!(for_url(&BaseUrl::parse(url).unwrap()).name, name, "{url}");
        }
        for preset in PRESETS.iter().filter(|preset| preset.url.starts_with("https") && !preset.hosts.is_empty()) {
            assert_eq!(for_url(&BaseUrl::parse(preset.url).unwrap()).name, preset.name);
        }
    }
}
