//! One row for each rule of failover: the settings, what happens to a request, and the steps that it is given.

use rand::{SeedableRng, rngs::SmallRng};

use self::Happens::*;
use super::*;
use crate::{
    config::Settings,
    policy::{Need, epoch},
    types::{Delivery, ErrorClass, Repair, Verdict},
};

const NAMES: [&str; 2] = ["a", "b"];

/// What follows a step. Each but `Refuses` first starts the attempt that the step asked for, if it asked for one.
enum Happens {
    Refuses(fn(Instant) -> Refusal),
    Fails(Failure),
    /// The request's oldest running attempt is overdue after this many seconds.
    Overdue(RaceReason, u64),
    /// Time passes until the plan wants to be woken.
    Timer,
    /// The attempt begins to answer, and then breaks off.
    Cut(Delivered),
    /// The attempt begins to answer, and is then silent for this many seconds at a stalled model.
    Freezes(Delivered, u64),
    /// The request for a recovery has been prepared.
    Prepared,
}

struct Scenario {
    config: Config,
    plan: Plan,
    budgets: RetryBudgets,
    now: Instant,
    has_stale_answer: bool,
    running: Vec<AttemptId>,
    last_step: Step,
}

impl Scenario {
    /// `first` has settings of provider `a`, and then any tables.
    fn new(first: &str) -> Self {
        let toml = format!(
            "[[provider]]\nname = 'b'\npriority = 2\nbase_url = 'http://b'\n\
             [[provider]]\nname = 'a'\npriority = 1\nbase_url = 'http://a'\n{first}"
        );
        let Settings { config, providers, .. } = Settings::new(Config::from_toml(&toml).unwrap()).unwrap();
        let candidates = providers.iter().rev().enumerate().map(|(index, one)| Candidate::new(index, one, None));
        let now = epoch();
        Self {
            plan: Plan::new(candidates.collect(), config.timeouts.deadline, now),
            budgets: RetryBudgets { retries: RetryBudget::for_retries(0.2), hedges: RetryBudget::for_hedges(0.1) },
            config,
            now,
            has_stale_answer: false,
            running: Vec::new(),
            last_step: Step::Continue,
        }
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn cause(&mut self, happens: Happens) -> Cause {
        match (&happens, &self.last_step) {
            (Refuses(refusal), Step::Admit(candidate, _)) => return Cause::Refused(*candidate, refusal(self.now)),
            (_, Step::Admit(candidate, _)) => self.running.push(self.plan.started(*candidate, self.now)),
            _ => {}
        }
        match happens {
            Refuses(_) => panic!("no candidate was asked"),
            Fails(failure) => Cause::Failed(self.running.pop().unwrap(), failure),
            Overdue(reason, seconds) => {
                self.now += Duration::from_secs(seconds);
                Cause::Overdue(self.running[0], reason)
            }
            Timer => {
                self.now = self.plan.wake_at().unwrap();
                Cause::Timer
            }
            Cut(delivered) => Cause::StreamCut(self.running.pop().unwrap(), fault(), delivered),
            Freezes(delivered, seconds) => {
                Cause::StreamStalled(self.running[0], Duration::from_secs(seconds), delivered)
            }
            Prepared => Cause::Ready,
        }
    }

    fn decide(&mut self, cause: Cause) -> String {
        let mut at = Situation {
            config: &self.config,
            now: self.now,
            rng: &mut SmallRng::seed_from_u64(1),
            budgets: &mut self.budgets,
            is_down: &|_| false,
            has_stale_answer: self.has_stale_answer,
        };
        self.last_step = self.plan.on(cause, &mut at);
        match &self.last_step {
            Step::Admit(candidate, terms) if terms.need == Need::Ordinary => NAMES[*candidate].into(),
            Step::Admit(candidate, terms) => format!("{}:{:?}", NAMES[*candidate], terms.need),
            Step::Wait(queues) => format!("wait({})", queues.iter().map(|(one, _)| NAMES[*one]).collect::<String>()),
            Step::Continue => "continue".into(),
            Step::RaceLater(at) => format!("later({})", (*at - self.now).as_secs()),
            Step::Recover(recovery) => format!("{recovery:?}"),
            Step::GiveUp { kind, .. } => format!("{kind:?}"),
        }
    }

    #[track_caller]
    fn expect(mut self, events: impl IntoIterator<Item = Happens>, expected: &str) {
        let mut steps = vec![self.decide(Cause::Ready)];
        for happens in events {
            let cause = self.cause(happens);
            steps.push(self.decide(cause));
        }
        assert_eq!(steps.join(" "), expected);
    }
}

fn given(settings: &str) -> Scenario {
    Scenario::new(settings)
}

fn fault() -> Failure {
    Failure::fault("down")
}

fn error(verdict: Verdict, class: ErrorClass) -> Failure {
    let mut failure = Failure::new(verdict, Delivery::Rejected, "refused");
    failure.class = Some(class);
    failure
}

fn throttled(seconds: u64) -> Failure {
    let mut failure = error(Verdict::Throttled, ErrorClass::Throttled);
    failure.retry_after = Some(Duration::from_secs(seconds));
    failure
}

fn invalid() -> Failure {
    error(Verdict::CallersFault, ErrorClass::BadRequest)
}

fn filtered() -> Failure {
    changed(invalid(), |failure| failure.is_final = true)
}

fn changed(mut failure: Failure, change: impl FnOnce(&mut Failure)) -> Failure {
    change(&mut failure);
    failure
}

#[test]
#[rustfmt::skip]
fn failures() {
    let no_retries = |scenario: &mut Scenario| while scenario.budgets.retries.spend(scenario.now) {};
    let timeout = || Failure::timeout("silent");
    given("").expect([Fails(fault())], "a b");
    given("").expect([Fails(fault()), Fails(fault()), Timer], "a b wait() a");
    given("").expect([Fails(timeout()), Fails(fault()), Timer], "a b wait() b");
    given("").expect([Fails(timeout()), Fails(timeout())], "a b Unavailable");
    given("").expect([Fails(throttled(600)), Fails(throttled(600))], "a b Throttled");
    given("").expect([Timer], "a Deadline");
    given("").with(no_retries).expect([Fails(fault()), Fails(fault())], "a b Unavailable");
    given("").with(|it| it.has_stale_answer = true).expect([Fails(fault()), Fails(fault())], "a b Unavailable");
    given("tries = 2").expect([Fails(fault()), Timer, Fails(fault())], "a wait() a b");
    given("tries = 2").expect([Fails(throttled(600))], "a b");
    given("[retry]\nmax_attempts = 1").expect([Fails(fault()), Fails(fault())], "a b Unavailable");
}

#[test]
#[rustfmt::skip]
fn refusals() {
    let soon = |now| Refusal::RateLimited(now + Duration::from_secs(1));
    let sooner = |now| Refusal::Cooldown(now + Duration::from_millis(1));
    let too_late = |now| Refusal::RateLimited(now + Duration::from_hours(1));
    given("").expect([Refuses(|_| Refusal::Busy), Refuses(|_| Refusal::Busy)], "a b wait(ab)");
    given("").expect([Refuses(soon), Refuses(sooner)], "a b wait(b)");
    given("").expect([Refuses(too_late), Refuses(too_late)], "a b Throttled");
    given("").expect([Refuses(|_| Refusal::Drained), Refuses(|_| Refusal::Unpriced)], "a b Unavailable");
    given("").expect([Refuses(|_| Refusal::OnTrial), Refuses(|_| Refusal::Drained)], "a b a:LastChoice");
    given("").expect([Refuses(|_| Refusal::Slow), Refuses(|_| Refusal::Drained)], "a b a:LastChoice");
    given("on_limit = 'wait'").expect([Refuses(soon)], "a wait(a)");
}

#[test]
#[rustfmt::skip]
fn rejections() {
    let repairable = || changed(invalid(), |failure| failure.repair = Some(Repair::Avoid(crate::types::Api::Chat)));
    let too_long = || error(Verdict::CannotServe, ErrorClass::ContextOverflow);
    given("").expect([Fails(invalid()), Fails(invalid())], "a b Rejected");
    given("").expect([Fails(invalid()), Refuses(|_| Refusal::Busy)], "a b Rejected");
    given("").expect([Fails(filtered())], "a Rejected");
    given("").expect([Fails(repairable()), Fails(invalid())], "a a b");
    given("").expect([Fails(too_long()), Fails(fault()), Timer, Fails(fault())], "a b wait() b Rejected");
    given("[retry]\nsecond_opinion = false").expect([Fails(invalid())], "a Rejected");
}

#[test]
#[rustfmt::skip]
fn side_effects() {
    let acting = || given("").with(|it| it.plan.has_side_effects = true);
    acting().expect([Fails(fault())], "a OutcomeUnknown");
    acting().expect([Fails(throttled(1))], "a b");
    acting().expect([Cut(Delivered::Reasoning)], "a Cut");
}

#[test]
#[rustfmt::skip]
fn races() {
    use RaceReason::{Stall, Straggler, Stranded};
    let hedged = || given("").with(|it| it.plan.hedge_after = Some(Duration::from_secs(1)));
    let drained = || Refuses(|_| Refusal::Drained);
    given("").expect([Overdue(Stall, 3)], "a b");
    given("").expect([Overdue(Stall, 3), drained()], "a b later(5)");
    given("").expect([Overdue(Stall, 3), Fails(invalid())], "a b later(5)");
    given("").expect([Overdue(Stall, 3), Overdue(Stall, 0)], "a b continue");
    given("").expect([Overdue(Stranded, 3), drained()], "a a b");
    given("").expect([Overdue(Straggler, 3), drained()], "a a later(5)");
    given("").expect([Overdue(Straggler, 3), Fails(fault())], "a a later(5)");
    given("").expect([Overdue(Straggler, 60), drained()], "a a b");
    given("").expect([Overdue(Stall, 3), Fails(filtered()), Fails(fault())], "a b later(5) Rejected");
    given("").expect([Overdue(Straggler, 3), Fails(Failure::timeout("")), Fails(fault()), Fails(fault()), Timer], "a a later(5) b wait() b");
    hedged().expect([Timer], "a b");
    hedged().expect([Timer, Refuses(|_| Refusal::Busy)], "a b later(0)");
    hedged().with(|it| assert!(it.budgets.hedges.spend(it.now))).expect([Timer], "a continue");
}

#[test]
#[rustfmt::skip]
fn broken_streams() {
    use Delivered::{Everything, Other, Reasoning, Text};
    let continuing = || given("tries = 3\n[stream]\non_cut = 'continue'");
    let restarting = || given("").with(|it| it.plan.restarts_on_cut = true);
    given("").expect([Cut(Reasoning), Prepared], "a Continue b");
    given("").expect([Cut(Text)], "a Cut");
    given("").expect([Freezes(Text, 3), Freezes(Text, 10)], "a later(7) Cut");
    continuing().expect([Cut(Text), Prepared], "a Continue b");
    continuing().expect([Freezes(Text, 3), Prepared], "a Continue b");
    continuing().expect([Cut(Other)], "a Cut");
    restarting().expect([Cut(Other), Prepared], "a Restart b");
    restarting().expect([Cut(Everything)], "a Cut");
}
