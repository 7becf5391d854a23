//! Fits a conversation's tools to one target, and restores the tool calls in its answer.

use std::collections::{HashMap, HashSet};

use super::{
    Conversation, Format, Part, Role, Tool, ToolChoice, ToolKind, ToolName, Turn,
    schema::{self, Strictness},
    tool_ids::{self, UniqueIds},
};
use crate::{
    config::ToolIds,
    types::Api,
    wire::{
        json::{escape, unescape},
        outgoing::{Form, LeftOut, Profile, Unsupported, unsupported},
        protocol::CallStart,
    },
};

/// The shortest limit on a name among the vendors.
const MAX_NAME_LENGTH: usize = 64;
/// OpenAI's limit on Chat Completions. Beyond it, deferred tools wait until a search has found them.
const MAX_TOOLS: usize = 128;
/// The namespace of tools that have none.
const DEFAULT_NAMESPACE: &str = "functions";

/// Maps the tool calls of an answer back to the caller's own tools.
#[derive(Debug, Default)]
pub(crate) struct ToolMap {
    /// The tools that the target knows by another name or as another kind.
    originals: HashMap<String, Original>,
    /// The call ids in the caller's history, which no new call may repeat.
    ids: UniqueIds,
}

#[derive(Debug)]
struct Original {
    namespace: String,
    name: String,
    kind: ToolKind,
}

impl ToolMap {
    pub fn restore(&mut self, call: CallStart) -> CallStart {
        let id = self.ids.issue(&call.id);
        match self.originals.get(&call.name) {
            Some(Original { namespace, name, kind }) => {
                CallStart { id, namespace: namespace.clone(), name: name.clone(), kind: *kind }
            }
            None => CallStart { id, ..call },
        }
    }
}

/// Gives each tool a name that is legal everywhere. The first to ask keeps its name, so later tools rename none.
#[derive(Default)]
struct LegalNames<'a> {
    given: HashMap<ToolName<'a>, String>,
    taken: HashSet<String>,
}

impl<'a> LegalNames<'a> {
    fn rename(&mut self, tool: &mut ToolName<'a>) {
        let legal = self.given.entry(std::mem::take(tool)).or_insert_with_key(|tool| {
            let mut name = match tool.namespace {
                "" | DEFAULT_NAMESPACE => tool.name.to_string(),
                namespace => format!("{}__{}", namespace.trim_end_matches('_'), tool.name),
            };
            while !tool_ids::is_word(&name) || name.len() > MAX_NAME_LENGTH || self.taken.contains(&name) {
                name = hashed(&name);
            }
            self.taken.insert(name.clone());
            name
        });
        tool.name = legal.clone().into();
    }
}

/// A hash of the name, and then as much of its end as fits, since that says what the tool does.
fn hashed(name: &str) -> String {
    let prefix = format!("t{}_", tool_ids::hash(name));
    let legal: String = name.chars().map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' }).collect();
    let kept = legal.len().min(MAX_NAME_LENGTH - prefix.len());
    prefix + &legal[legal.len() - kept..]
}

impl<'a> Conversation<'a> {
    pub(super) fn fit_tools(&mut self, target: &Profile, left_out: &mut LeftOut) -> Result<ToolMap, Unsupported> {
        self.drop_hosted_tools(left_out)?;
        self.drop_repeated_tools();
        if self.tools.len() > MAX_TOOLS && self.hosted_tools.iter().all(|kind| !kind.starts_with("tool_search")) {
            self.tools.retain(|tool| !tool.is_deferred);
        }
        for tool in &mut self.tools {
            fit_schema(tool, target, left_out);
        }
        self.fit_format(target, left_out);
        self.rename_tools(target.caller)
    }

    fn drop_hosted_tools(&mut self, left_out: &mut LeftOut) -> Result<(), Unsupported> {
        for kind in &self.hosted_tools {
            if self.tools.is_empty() && self.tool_choice != ToolChoice::None {
                return unsupported(format!("a request for the hosted tool `{kind}`"));
            }
            left_out.note(&format!("tools[].{kind}"));
        }
        Ok(())
    }

    /// A tool that is defined again, as when a search loads it, keeps its place and takes the later definition.
    fn drop_repeated_tools(&mut self) {
        let mut places = HashMap::new();
        for tool in std::mem::take(&mut self.tools) {
            match *places.entry(tool.name.clone()).or_insert(self.tools.len()) {
                place if place < self.tools.len() => self.tools[place] = tool,
                _ => self.tools.push(tool),
            }
        }
    }

    fn rename_tools(&mut self, caller: Api) -> Result<ToolMap, Unsupported> {
        let mut names = LegalNames::default();
        let rule = if caller == Api::Messages { ToolIds::WordCharacters } else { ToolIds::UpTo64 };
        let mut map = ToolMap { originals: HashMap::new(), ids: UniqueIds::new(rule) };
        if let ToolChoice::Tool(chosen) = &mut self.tool_choice {
            let Some(tool) = self.tools.iter().find(|tool| tool.name.name == chosen.name) else {
                return unsupported(format!("a forced call to the tool `{}`", chosen.name));
            };
            *chosen = tool.name.clone();
        }
        for tool in &mut self.tools {
            let ToolName { namespace, name } = tool.name.clone();
            names.rename(&mut tool.name);
            if tool.name.name != name || !namespace.is_empty() || tool.kind != ToolKind::Function {
                let original =
                    Original { namespace: unescape(namespace).into(), name: unescape(&name).into(), kind: tool.kind };
                map.originals.insert(tool.name.name.to_string(), original);
            }
        }
        if let ToolChoice::Tool(chosen) = &mut self.tool_choice {
            names.rename(chosen);
        }
        for part in self.turns.iter_mut().flat_map(|turn| &mut turn.parts) {
            if let Part::Call(call) = part {
                names.rename(&mut call.tool);
                map.ids.reserve(&call.id);
            }
        }
        Ok(map)
    }

    fn fit_format(&mut self, target: &Profile, left_out: &mut LeftOut) {
        let Format::Schema { schema, is_strict, .. } = &mut self.format else { return };
        if target.api != Api::Messages {
            if *is_strict && !schema::allows(schema, Strictness::OpenAi) {
                *is_strict = false;
                left_out.note("strict");
            }
            return;
        }
        // Messages enforces every format, so a schema that it cannot enforce becomes an instruction.
        let closed = schema::with_closed_objects(schema);
        if schema::allows(&closed, Strictness::Anthropic) {
            *schema = closed.into();
            return;
        }
        if *is_strict {
            left_out.note("strict");
        }
        let rule = "Give your final answer as JSON alone, with no code fence. It must match this JSON Schema:";
        let instruction = Part::text(format!(r"{rule}\n{}", escape(schema)));
        match self.turns.first_mut().filter(|turn| turn.role == Role::System) {
            Some(system) => system.parts.push(instruction),
            None => self.turns.insert(0, Turn { role: Role::System, parts: vec![instruction] }),
        }
        self.format = Format::Text;
    }
}

fn fit_schema(tool: &mut Tool, target: &Profile, left_out: &mut LeftOut) {
    let plain = match target.form {
        Form::Portable => schema::portable(&tool.schema),
        Form::Usual => schema::as_object(&tool.schema),
    };
    if let Some(plain) = plain {
        if plain.lost_constraints {
            // The model is still told the rules that the target cannot take as a schema.
            let rules = format!(r"\n\nThe arguments must match this JSON Schema:\n{}", escape(&tool.schema));
            tool.description.to_mut().push_str(&rules);
            left_out.note("tools[].schema");
        }
        tool.schema = plain.schema.into();
    }
    let strictness = if target.api == Api::Messages { Strictness::Anthropic } else { Strictness::OpenAi };
    if tool.is_strict && (target.form == Form::Portable || !schema::allows(&tool.schema, strictness)) {
        tool.is_strict = false;
        left_out.note("tools[].strict");
    }
}
