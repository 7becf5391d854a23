//! Fits a conversation's turns to one target. It changes their form, and never what they say.

use std::collections::HashMap;

use super::{Arguments, Conversation, Part, Role, ToolChoice, ToolMap, Turn, tool_ids::UniqueIds};
use crate::{
    config::{Reasoning, ToolIds, TurnOrder},
    types::Api,
    wire::{
        json::{arguments_object, is_blank, unescape},
        outgoing::{Form, LeftOut, Profile, Unsupported},
    },
};

/// Fills a turn that a strict order of roles demands, where the conversation has none.
const FILLER: &str = "…";
/// Asks for another turn where a protocol would otherwise carry on the assistant's last one.
const CONTINUE: &str = "Continue.";
const SUMMARIZE: &str = "Write a summary of this conversation that can replace it. Keep the task, the decisions made, \
    the work done, the facts learned, exact names and paths, and what remains to do. Do not call any tool.";

impl Conversation<'_> {
    /// Makes the conversation one that `target` accepts, and returns what it takes to restore the answer's tool calls.
    pub fn fit(&mut self, target: &Profile, left_out: &mut LeftOut) -> Result<ToolMap, Unsupported> {
        let order = if target.form == Form::Portable { TurnOrder::Alternating } else { target.turn_order() };
        let tool_map = self.fit_tools(target, left_out)?;
        if self.is_compaction {
            self.push(Role::User, Part::text(SUMMARIZE));
            self.tool_choice = ToolChoice::None;
        }
        self.drop_unreadable_parts(target, left_out);
        self.pair_results_with_calls(target.tool_ids());
        if target.api == Api::Messages || target.form == Form::Portable {
            self.make_arguments_objects();
        }
        if target.api == Api::Chat {
            self.move_media_out_of_results();
        }
        if order != TurnOrder::Free {
            self.move_late_system_to_user();
        }
        self.merge_turns();
        if order == TurnOrder::Alternating || target.api == Api::Messages {
            self.alternate_roles(target.api);
        }
        if target.form == Form::Portable {
            self.drop_hints(left_out);
        }
        Ok(tool_map)
    }

    /// Leaves out other providers' reasoning, and anything else that has no meaning for the target.
    fn drop_unreadable_parts(&mut self, target: &Profile, left_out: &mut LeftOut) {
        let needs_reasoning = target.api == Api::Chat && target.preset.reasoning == Reasoning::RequiredWithToolCalls;
        for turn in &mut self.turns {
            let keeps_state = |part: &Part| matches!(part, Part::State(state) if target.can_read(state));
            let has_own_state = turn.parts.iter().any(keeps_state);
            turn.parts.retain(|part| match part {
                Part::Text(text) => !is_blank(text),
                Part::CacheBreakpoint(_) if !target.caches_explicitly() => {
                    left_out.note("cache_control");
                    false
                }
                Part::Reasoning(_) if needs_reasoning => true,
                // The state holds this text too.
                Part::Reasoning(_) if has_own_state => false,
                Part::Reasoning(_) | Part::State(_) if !keeps_state(part) => {
                    left_out.note(LeftOut::REASONING);
                    false
                }
                _ => true,
            });
        }
        // Reasoning alone is what a cut stream leaves behind, and providers refuse it.
        let says_something =
            |part: &Part| !matches!(part, Part::Reasoning(_) | Part::State(_) | Part::CacheBreakpoint(_));
        self.turns.retain(|turn| turn.parts.iter().any(says_something));
        self.merge_turns();
    }

    /// Gives each call a legal and unique id, and moves its result to the start of the turn that follows it.
    fn pair_results_with_calls(&mut self, rule: ToolIds) {
        let mut ids = UniqueIds::new(rule);
        // For each id that the caller used: the calls that await a result, with their new id and their turn.
        let mut unanswered: HashMap<String, Vec<(String, usize)>> = HashMap::new();
        let mut results: Vec<Vec<Part>> = self.turns.iter().map(|_| Vec::new()).collect();
        let is_tool_use = |part: &Part| matches!(part, Part::Call(_) | Part::Result(_));
        for (index, turn) in self.turns.iter_mut().enumerate().filter(|(_, turn)| turn.parts.iter().any(is_tool_use)) {
            for part in std::mem::take(&mut turn.parts) {
                match part {
                    Part::Call(mut call) => {
                        let id = ids.issue(&call.id);
                        let callers_id = std::mem::replace(&mut call.id, id.clone().into());
                        let waiting = unanswered.entry(callers_id.into()).or_default();
                        waiting.retain(|(_, turn)| *turn == index);
                        waiting.insert(0, (id, index));
                        turn.parts.push(Part::Call(call));
                    }
                    Part::Result(mut result) => match unanswered.get_mut(&*result.call_id).and_then(Vec::pop) {
                        Some((id, call_turn)) => {
                            result.call_id = id.into();
                            results[call_turn].push(Part::Result(result));
                        }
                        None => {
                            turn.parts.push(Part::text(format!("Result of the tool call {}:", result.call_id)));
                            turn.parts.append(&mut result.parts);
                        }
                    },
                    part => turn.parts.push(part),
                }
            }
        }
        for (turn, results) in std::mem::take(&mut self.turns).into_iter().zip(results) {
            self.extend(turn.role, turn.parts);
            self.extend(Role::User, results);
        }
    }

    /// Wraps arguments that are not a JSON object in one, so that one bad call does not strand the conversation.
    fn make_arguments_objects(&mut self) {
        for part in self.turns.iter_mut().flat_map(|turn| &mut turn.parts) {
            if let Part::Call(call) = part
                && let Arguments::String(escaped) = call.arguments
            {
                let object = match arguments_object(&unescape(escaped)) {
                    Some(object) => object.to_owned(),
                    None => format!(r#"{{"arguments":"{escaped}"}}"#),
                };
                call.arguments = Arguments::Object(object.into());
            }
        }
    }

    /// In Chat Completions a result holds text only, so its images and files follow the results.
    fn move_media_out_of_results(&mut self) {
        for turn in &mut self.turns {
            let mut media = Vec::new();
            let mut result_count = 0;
            for part in &mut turn.parts {
                if let Part::Result(result) = part {
                    media.extend(result.parts.extract_if(.., |part| part.as_text().is_none()));
                    result_count += 1;
                }
            }
            turn.parts.splice(result_count..result_count, media);
        }
    }

    /// A system turn stays where it is, as the user's. Moving it to the front would change the prompt's prefix.
    fn move_late_system_to_user(&mut self) {
        for turn in self.turns.iter_mut().skip(1).filter(|turn| turn.role == Role::System) {
            turn.role = Role::User;
            for part in &mut turn.parts {
                if let Part::Text(text) = part {
                    *text = format!(r"<system>\n{text}\n</system>").into();
                }
            }
        }
    }

    fn merge_turns(&mut self) {
        self.turns.dedup_by(|later, earlier| {
            let is_same_role = later.role == earlier.role;
            if is_same_role {
                earlier.parts.append(&mut later.parts);
            }
            is_same_role
        });
    }

    /// Makes the user's turn the first and the last, and in Chat Completions keeps it from following a tool's.
    fn alternate_roles(&mut self, api: Api) {
        let is_result = |part: &Part| matches!(part, Part::Result(_));
        for Turn { role, mut parts } in std::mem::take(&mut self.turns) {
            if role == Role::Assistant && self.turns.last().is_none_or(|last| last.role == Role::System) {
                self.push(Role::User, Part::text(FILLER));
            }
            let result_count = parts.iter().take_while(|part| is_result(part)).count();
            if api == Api::Chat && (1..parts.len()).contains(&result_count) {
                self.extend(role, parts.drain(..result_count));
                self.push(Role::Assistant, Part::text(FILLER));
            }
            self.extend(role, parts);
        }
        if self.turns.last().is_none_or(|last| last.role != Role::User) {
            self.push(Role::User, Part::text(CONTINUE));
        }
    }

    fn drop_hints(&mut self, left_out: &mut LeftOut) {
        if self.effort.take().is_some() {
            left_out.note("effort");
        }
        if self.temperature.take().is_some() {
            left_out.note("temperature");
        }
        if self.top_p.take().is_some() {
            left_out.note("top_p");
        }
        self.shows_reasoning = false;
    }
}
