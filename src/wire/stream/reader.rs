//! Follows a provider's stream: has content begun, has it finished, has it failed?

use std::{ops::Range, time::SystemTime};

use bytes::Bytes;

use super::{
    sse::{self, Framer},
    template::Template,
};
use crate::{
    types::{Api, Failure},
    wire::{Billing, Head, Redactor, classify::classify_embedded, json::utf8, protocol},
};

/// The largest single event, and the most that may come before the first content.
pub(crate) const MAX_EVENT_SIZE: usize = 32 << 20;

#[derive(Debug, Default)]
pub(crate) struct StreamReader {
    api: Api,
    framer: Framer,
    template: Template,
    /// The event that has only the usage is not passed on.
    pub hides_usage: bool,
    unfinished_choices: u64,
    preamble: usize,
    content_events: u64,
    content_bytes: u64,
    /// Whether the last parsed event was reasoning, as every event that fits its template then is.
    is_in_reasoning: bool,
    has_answer: bool,
    has_end_marker: bool,
    pub billing: Option<Billing>,
    /// The id under which the provider keeps the answer.
    pub stored_id: Option<String>,
}

impl StreamReader {
    pub fn new(api: Api, choices: u64) -> Self {
        Self { api, unfinished_choices: choices, ..Self::default() }
    }

    /// From here on a failure can no longer be hidden from the caller.
    pub fn has_begun(&self) -> bool {
        self.content_events > 0 || self.is_complete()
    }

    /// Whether any content but reasoning has come.
    pub fn has_answer(&self) -> bool {
        self.has_answer
    }

    /// The answer is whole, though its usage may be still to come.
    pub fn is_complete(&self) -> bool {
        self.unfinished_choices == 0 || self.has_end_marker
    }

    /// Nothing more can follow.
    pub fn is_over(&self) -> bool {
        self.has_end_marker
    }

    pub fn has_unfinished_event(&self) -> bool {
        self.framer.unfinished() > 0
    }

    /// The bytes that cannot go to the caller yet.
    pub fn held_back(&self) -> usize {
        self.framer.unfinished() + self.preamble
    }

    /// Grows with every piece of content, and with nothing else.
    pub fn progress(&self) -> u64 {
        self.content_events
    }

    pub fn estimated_output_tokens(&self) -> u64 {
        self.content_events.max(self.content_bytes / 4)
    }

    /// Adds to `out` what the caller may have of `chunk`: whole events, up to any that reports a failure.
    pub fn read(
        &mut self,
        chunk: Bytes,
        out: &mut impl Extend<Bytes>,
        redactor: &Redactor,
        now: impl Fn() -> SystemTime,
    ) -> Result<(), Failure> {
        let run = redactor.answer(self.framer.push(chunk));
        let is_text = utf8(&run).is_ok();
        let mut passing = 0..0;
        let mut result = Ok(());
        let mut has_passed_any = false;
        let mut pass = |events: Range<usize>| {
            has_passed_any |= !events.is_empty();
            out.extend((!events.is_empty()).then(|| run.slice(events)));
        };
        while result.is_ok() && !self.has_end_marker {
            let rest = &run[passing.end..];
            if let Some(fit) = self
                .template
                .fit(rest)
                .filter(|fit| is_text && fit.length <= MAX_EVENT_SIZE && fit.content_length() > 0)
            {
                self.record_content(fit.content_length());
                passing.end += fit.length;
                continue;
            }
            let Some(event) = sse::events(rest).next() else { break };
            let end = passing.end + event.raw.len();
            match self.classify(&event, redactor, &now) {
                Ok(true) => passing.end = end,
                Ok(false) => pass(std::mem::replace(&mut passing, end..end)),
                Err(failure) => result = Err(failure),
            }
        }
        pass(passing);
        // Any part of a run keeps all of it in memory.
        self.preamble = if self.has_begun() { 0 } else { self.preamble + usize::from(has_passed_any) * run.len() };
        if self.held_back() > MAX_EVENT_SIZE {
            return Err(too_long());
        }
        result
    }

    /// Whether the event goes to the caller.
    fn classify(
        &mut self,
        event: &sse::Event,
        redactor: &Redactor,
        now: impl Fn() -> SystemTime,
    ) -> Result<bool, Failure> {
        let data = &*event.data;
        if event.raw.len() > MAX_EVENT_SIZE {
            return Err(too_long());
        }
        if event.is_keep_alive() {
            return Ok(self.has_begun());
        }
        let summary = match protocol::summarize(self.api, data) {
            Ok(summary)
                if summary.has_unknown_finish && !summary.is_error && self.progress() + summary.content as u64 == 0 =>
            {
                return Err(Failure::fault("the stream ended for an unknown reason, without content"));
            }
            Ok(summary) if !summary.is_error && event.name != b"error" => summary,
            Err(_) if event.name != b"error" => return Err(Failure::fault("the stream held an unreadable event")),
            _ => {
                let head = Head { status: 200, headers: &Default::default(), now: now() };
                return Err(classify_embedded(&head, redactor.error(Bytes::copy_from_slice(data))));
            }
        };
        self.is_in_reasoning = summary.is_reasoning;
        self.record_content(summary.content);
        self.unfinished_choices = self.unfinished_choices.saturating_sub(summary.finishes);
        self.has_end_marker = summary.is_end;
        self.billing = summary.billing.map(|billing| billing.after(self.billing)).or(self.billing);
        self.stored_id = summary.stored_id.or(self.stored_id.take());
        self.template.cut(event, summary.slots);
        Ok(!(summary.is_only_usage && self.hides_usage))
    }

    fn record_content(&mut self, bytes: usize) {
        if bytes > 0 {
            self.content_events += 1;
            self.content_bytes += bytes as u64;
            self.has_answer |= !self.is_in_reasoning;
        }
    }
}

fn too_long() -> Failure {
    Failure::fault(format!("an event or the stream's opening passed {} MiB", MAX_EVENT_SIZE >> 20))
}
