//! Turns the impairments that Providers report into one record for each outage, and counts what each costs.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use super::Finished;
use crate::{
    policy::provider::{Impairment, Severity},
    store::Tariff,
    types::{Event, Outage, Usd, Verdict},
};

const MAX_ENDED: usize = 50;
/// How long a model must stay back for its outage to end. One that is out again soon must stay back longer each time.
const SETTLING_TIMES: [Duration; 3] = [Duration::from_secs(15), Duration::from_mins(1), Duration::from_mins(4)];
const FLAPPING_WINDOW: Duration = Duration::from_mins(5);
/// A stray 429 is no outage. Throttling is one once it has lasted this long.
const MIN_THROTTLING_TIME: Duration = Duration::from_secs(3);
/// A hang is found some time after it began. An attempt that is older than this was thinking before that.
const MAX_BACKDATING: Duration = Duration::from_mins(1);

/// The models of an account that was out come back one by one. One that takes longer than this has its own outage.
const MODEL_RECOVERY_TIME: Duration = Duration::from_mins(1);

/// A target that a request could have gone to before, or as well as, the one that answered.
pub(crate) struct PassedOver<'a> {
    pub provider: &'a str,
    pub model: &'a Arc<str>,
    /// It has the same priority as the one that answered.
    pub is_equal: bool,
}

/// An outage that has not ended, or failures that may become one.
struct Open {
    outage: Outage,
    /// Until then it is only counted, so that a record includes the failures which opened the breaker.
    is_confirmed: bool,
    noticed: Instant,
    began: Instant,
    /// When it was last found to be the whole account's; `None` if it is one model's.
    account_out_at: Option<Instant>,
    /// `None` while it is out.
    back_since: Option<Instant>,
    /// The outages that it has had in quick succession before this one.
    relapses: usize,
    tariffs: BTreeMap<Arc<str>, Tariff>,
    /// What its requests cost, and what they would have cost here; `None` once a price was unknown.
    costs: Option<(Usd, Usd)>,
}

#[derive(Default)]
pub(super) struct Outages {
    open: Vec<Open>,
    /// Newest first, each with its end and its relapses.
    ended: VecDeque<(Outage, Instant, usize)>,
}

/// All that is wrong with one provider now.
pub(crate) struct ImpairmentReport<'a> {
    pub provider: &'a Arc<str>,
    pub impairments: &'a [Impairment],
    pub tariffs: &'a mut dyn FnMut() -> BTreeMap<Arc<str>, Tariff>,
    pub now: Instant,
    pub unix_time: Duration,
}

impl Outages {
    /// Returns the outages that begin or end.
    pub fn update(&mut self, report: &mut ImpairmentReport) -> Vec<Event> {
        let now = report.now;
        let impairments: Vec<_> =
            report.impairments.iter().map(|impairment| (self.record_for(report, impairment), impairment)).collect();
        let is_account_out = report.impairments.iter().any(|one| one.is_of_account && one.severity > Severity::Failing);

        let mut events = Vec::new();
        for (index, open) in
            self.open.iter_mut().enumerate().filter(|(_, open)| open.outage.provider == *report.provider)
        {
            let own = impairments.iter().filter(|(record, _)| *record == index).map(|(_, impairment)| *impairment);
            let impairment = own.max_by_key(|impairment| impairment.severity);
            // While the account is out, nothing shows whether a model that was out before it is back.
            let is_hidden = impairment.is_none() && is_account_out && open.is_confirmed;
            if !is_hidden {
                events.extend(open.on_impairment(impairment, now));
            }
        }
        let is_over =
            |open: &mut Open| open.outage.provider == *report.provider && open.ends_at().is_some_and(|at| at <= now);
        for open in Vec::from_iter(self.open.extract_if(.., is_over)) {
            events.extend(self.end(open, now).map(Event::OutageEnded));
        }
        events
    }

    /// The index of the record that `impairment` belongs to, which may be a new one.
    fn record_for(&mut self, report: &mut ImpairmentReport, impairment: &Impairment) -> usize {
        let mut own = self.open.iter().enumerate().filter(|(_, open)| open.outage.provider == *report.provider);
        let known = own
            .clone()
            .find(|(_, open)| open.outage.model == impairment.model)
            .or_else(|| own.find(|(_, open)| open.includes(impairment, report.now)));
        if let Some((index, _)) = known {
            return index;
        }
        let open = self.begin(report, impairment);
        self.open.push(open);
        self.open.len() - 1
    }

    /// When [`update`](Self::update) is due for this provider, if nothing else changes.
    pub fn wake_at(&self, provider: &str, now: Instant) -> Option<Instant> {
        let own = self.open.iter().filter(|open| *open.outage.provider == *provider);
        own.filter_map(|open| open.ends_at().or(open.confirms_at())).filter(|at| *at > now).min()
    }

    /// Ends the outages of a provider that has stopped, and returns them.
    pub fn forget(&mut self, provider: &str, now: Instant) -> Vec<Outage> {
        let mut ended = Vec::new();
        for mut open in Vec::from_iter(self.open.extract_if(.., |open| *open.outage.provider == *provider)) {
            open.outage.is_removed = open.back_since.is_none();
            ended.extend(self.end(open, now));
        }
        ended
    }

    fn begin(&self, report: &mut ImpairmentReport, impairment: &Impairment) -> Open {
        let now = report.now;
        let is_same = |outage: &Outage| outage.provider == *report.provider && outage.model == impairment.model;
        let earlier = self.ended.iter().find(|(outage, end, _)| is_same(outage) && now < *end + FLAPPING_WINDOW);
        let outage = Outage {
            provider: report.provider.clone(),
            model: impairment.model.clone(),
            began: report.unix_time.as_secs(),
            ..Outage::default()
        };
        Open {
            outage,
            is_confirmed: false,
            noticed: now,
            began: now,
            account_out_at: None,
            back_since: None,
            relapses: earlier.map_or(0, |(.., relapses)| (relapses + 1).min(SETTLING_TIMES.len() - 1)),
            tariffs: (report.tariffs)(),
            costs: Some((Usd::ZERO, Usd::ZERO)),
        }
    }

    fn end(&mut self, open: Open, now: Instant) -> Option<Outage> {
        let mut outage = open.is_confirmed.then(|| open.record(now))?;
        outage.ended = Some(outage.began + outage.duration.as_secs());
        outage.is_recovering = false;
        self.ended.truncate(MAX_ENDED - 1);
        self.ended.push_front((outage.clone(), now, open.relapses));
        Some(outage)
    }

    pub fn on_request(&mut self, request: &Finished, now: Instant) {
        if self.open.is_empty() {
            return;
        }
        let answer =
            request.attempts.last().filter(|attempt| attempt.verdict == Verdict::Success && request.provider.is_some());
        if let Some(answer) = answer {
            self.open.retain(|open| open.is_confirmed || !open.covers(&answer.provider, &answer.model));
        } else if !request.is_unanswered() {
            return;
        }
        let passed_over = (request.passed_over)();
        for open in &mut self.open {
            let is_affected = |target: &&PassedOver| {
                open.covers(target.provider, target.model) && !(target.is_equal && open.back_since.is_some())
            };
            if let Some(target) = passed_over.iter().find(is_affected) {
                open.count(request, target.model, now);
            }
        }
    }

    /// Those that have not ended, and then the others, newest first.
    pub fn records(&self, now: Instant) -> Vec<Outage> {
        let open = self.open.iter().rev().filter(|open| open.is_confirmed).map(|open| open.record(now));
        open.chain(self.ended.iter().map(|(outage, ..)| outage.clone())).collect()
    }
}

impl Open {
    /// Whether it is an account's outage that `impairment`, which names another model or none, is part of.
    fn includes(&self, impairment: &Impairment, now: Instant) -> bool {
        let is_recent = |at| self.is_confirmed && self.outage.model.is_none() && now < at + MODEL_RECOVERY_TIME;
        self.account_out_at.is_some_and(|at| impairment.is_of_account || is_recent(at))
    }

    fn covers(&self, provider: &str, model: &str) -> bool {
        *self.outage.provider == *provider && self.outage.model.as_ref().is_none_or(|own| **own == *model)
    }

    fn on_impairment(&mut self, impairment: Option<&Impairment>, now: Instant) -> Option<Event> {
        let Some(impairment) =
            impairment.filter(|impairment| !self.is_confirmed || impairment.severity > Severity::Failing)
        else {
            self.back_since.get_or_insert(now);
            return None;
        };
        self.back_since = None;
        self.outage.cause = impairment.cause.clone();
        if impairment.is_of_account {
            self.account_out_at = Some(now);
            self.outage.model.take_if(|model| Some(&*model) != impairment.model.as_ref());
        } else if self.outage.model.is_some() {
            self.account_out_at = None;
        }
        let is_outage = match impairment.severity {
            Severity::Failing => false,
            Severity::Throttling => now >= self.noticed + MIN_THROTTLING_TIME,
            Severity::Down => true,
        };
        if self.is_confirmed || !is_outage {
            return None;
        }
        self.is_confirmed = true;
        Some(Event::OutageBegan(self.record(now)))
    }

    fn confirms_at(&self) -> Option<Instant> {
        (!self.is_confirmed).then_some(self.noticed + MIN_THROTTLING_TIME)
    }

    fn ends_at(&self) -> Option<Instant> {
        self.back_since.map(|since| since + SETTLING_TIMES[self.relapses])
    }

    fn count(&mut self, request: &Finished, model: &str, now: Instant) {
        let wait = request.first_token.unwrap_or(request.duration);
        self.outage.longest_wait = self.outage.longest_wait.max(wait);
        let was_tried = request.attempts.iter().any(|attempt| self.covers(&attempt.provider, &attempt.model));
        let arrived = now - request.duration;
        if was_tried && arrived + MAX_BACKDATING > self.noticed {
            self.began = self.began.min(arrived);
        }
        let usual_cost = match request.attempts.last().filter(|_| request.provider.is_some()) {
            Some(answer) => {
                self.outage.answered_elsewhere += 1;
                self.tariffs.get(model).and_then(|tariff| tariff.price(&answer.usage))
            }
            None => {
                self.outage.lost += 1;
                Some(Usd::ZERO)
            }
        };
        let cost: Option<Usd> = request.attempts.iter().map(|attempt| attempt.cost.usd()).sum();
        self.costs = self.costs.and_then(|(spent, usual)| Some((spent + cost?, usual + usual_cost?)));
    }

    fn record(&self, now: Instant) -> Outage {
        Outage {
            began: self.outage.began.saturating_sub((self.noticed - self.began).as_secs()),
            is_recovering: self.back_since.is_some(),
            duration: self.back_since.unwrap_or(now) - self.began,
            extra_cost_usd: self.costs.map(|(spent, usual)| spent - usual),
            ..self.outage.clone()
        }
    }
}
