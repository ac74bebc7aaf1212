//! What is known of one node's health, and when to probe it. Pure.
//!
//! A call's reply never decides the node's condition, since a client can provoke errors. It only
//! makes a check due. Probes decide.
#![deny(clippy::disallowed_methods)]

use std::time::{Duration, Instant};

use super::pings::{Ping, Pings};

/// How often an ejected node is checked: at first, and once it has been out for [`LONG_OUT`].
const RECHECK: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];
const LONG_OUT: Duration = Duration::from_secs(60);
/// After a check that found nothing wrong, failed and overdue calls cause no other for this long.
const COOLDOWN: Duration = Duration::from_secs(5);
/// The same where the node refused the check's credentials, which is an entry in an audit log.
const REFUSED_COOLDOWN: Duration = Duration::from_secs(10 * 60);
/// For this long after the last of them, failures in a row count as calls under way. Otherwise a
/// node that fails fast would always be the least busy.
const PENALTY: Duration = Duration::from_secs(5);
/// Nodes learn of a new cluster manager at different times, so one that is out may only be last.
const ABANDON_AFTER_EJECTION: Duration = Duration::from_secs(2);
/// No call is abandoned before it has waited this long.
const MIN_WAIT: Duration = Duration::from_secs(3);

/// Best first. A node that is not `Up` is ejected: it gets calls only while no node is better.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Condition {
    Up,
    /// It has not joined a cluster, or has no cluster manager.
    Unjoined,
    /// It refuses connections, fails its checks, or is not a node at all.
    Failing,
    /// It does not answer. This is the worst, since a write that it is sent has an unknown outcome.
    Silent,
}

pub struct Health {
    condition: Condition,
    ejected_at: Option<Instant>,
    /// In a row, and the time of the last.
    failures: (usize, Instant),
    /// When a call last failed or was overdue.
    doubted: Option<Instant>,
    /// When the last check ended, and for how long doubts cause no other.
    checked: Option<(Instant, Duration)>,
    is_being_checked: bool,
    pings: Pings,
}

impl Health {
    pub fn new(now: Instant) -> Self {
        Self {
            condition: Condition::Up,
            ejected_at: None,
            failures: (0, now),
            doubted: None,
            checked: None,
            is_being_checked: false,
            pings: Pings::new(now),
        }
    }

    pub fn condition(&self) -> Condition {
        self.condition
    }

    /// Returns the condition before.
    pub fn set_condition(&mut self, now: Instant, condition: Condition) -> Condition {
        let before = std::mem::replace(&mut self.condition, condition);
        self.ejected_at = (condition != Condition::Up).then(|| self.ejected_at.unwrap_or(now));
        if condition == Condition::Up && before != condition {
            self.failures.0 = 0;
        }
        before
    }

    /// How many calls the balancer adds to those under way.
    pub fn penalty(&self, now: Instant) -> usize {
        if now < self.failures.1 + PENALTY { self.failures.0 } else { 0 }
    }

    /// Any reply, to a call or a check.
    pub fn handle_reply(&mut self, now: Instant) {
        self.pings.handle_reply(now);
    }

    pub fn has_replied_since(&self, since: Instant) -> bool {
        self.pings.has_replied_since(since)
    }

    pub fn handle_success(&mut self) {
        self.failures.0 = 0;
    }

    pub fn handle_failure(&mut self, now: Instant) {
        self.failures = (self.penalty(now) + 1, now);
        self.doubted = Some(now);
    }

    /// A call that was sent at `began` is still waiting. It says so once a second.
    pub fn handle_overdue(&mut self, now: Instant, began: Instant, may_abandon: bool) {
        self.doubted = Some(now);
        self.pings.handle_overdue(now);
        if may_abandon && now >= began + MIN_WAIT {
            self.pings.want_new_connections(now);
        }
    }

    /// Whether a call that was sent at `began` is unlikely to be answered, while another attempt
    /// would be. `has_alternative` says whether another node is up.
    pub fn is_dead_end(&self, now: Instant, began: Instant, has_alternative: bool) -> bool {
        let is_out = self.ejected_at.is_some_and(|at| now >= at + ABANDON_AFTER_EJECTION);
        now >= began + MIN_WAIT && ((is_out && has_alternative) || self.pings.was_lost_since(began))
    }

    /// Whether to check the node now. If so, [`Self::handle_checked`] must follow.
    pub fn poll_check(&mut self, now: Instant, is_identified: bool) -> bool {
        let is_past = |wait| self.checked.is_none_or(|(at, _)| now >= at + wait);
        let is_due = match self.ejected_at {
            Some(at) => is_past(RECHECK[usize::from(now >= at + LONG_OUT)]),
            None if !is_identified => is_past(RECHECK[0]),
            None => self.doubted.is_some() && is_past(self.checked.map_or(COOLDOWN, |it| it.1)),
        };
        let begins = is_due && !self.is_being_checked;
        if begins {
            (self.is_being_checked, self.doubted) = (true, None);
        }
        begins
    }

    pub fn handle_checked(&mut self, now: Instant, was_refused: bool) {
        let cooldown = if was_refused { REFUSED_COOLDOWN } else { COOLDOWN };
        (self.is_being_checked, self.checked) = (false, Some((now, cooldown)));
    }

    pub fn poll_ping(&mut self, now: Instant) -> Option<Ping> {
        self.pings.poll_ping(now)
    }

    pub fn handle_ping_ended(&mut self, now: Instant, ping: Ping, is_answered: bool) {
        self.pings.handle_ended(now, ping, is_answered);
    }

    /// Whether a ping has just been found lost.
    pub fn poll_loss(&mut self, now: Instant) -> bool {
        self.pings.poll_loss(now)
    }

    pub fn is_silent(&self, now: Instant) -> bool {
        self.pings.is_silent(now)
    }
}

#[cfg(test)]
#[allow(clippy::disallowed_methods)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// The seconds, of the first `seconds`, at which a check begins while every call fails.
    fn checks(health: &mut Health, start: Instant, seconds: u32, are_refused: bool) -> Vec<u32> {
        let is_checked = |second: &u32| {
            let now = start + SECOND * *second;
            health.handle_failure(now);
            health.poll_check(now, true).then(|| health.handle_checked(now, are_refused)).is_some()
        };
        (0..seconds).filter(is_checked).collect()
    }

    #[test]
    fn failing_calls_eject_nothing_and_cause_few_checks() {
        let now = Instant::now();
        let mut health = Health::new(now);
        assert!(!health.poll_check(now, true));
        assert_eq!(checks(&mut health, now, 12, false), [0, 5, 10]);
        assert_eq!(health.condition(), Condition::Up);
        assert_eq!(checks(&mut Health::new(now), now, 1000, true), [0, 600]);
    }

    #[test]
    fn a_node_that_stays_out_is_checked_less_often() {
        let now = Instant::now();
        let mut health = Health::new(now);
        health.set_condition(now, Condition::Failing);
        assert_eq!(checks(&mut health, now, 70, false)[57..], [57, 58, 59, 64, 69]);
    }

    #[test]
    fn failures_count_as_load_until_a_success_or_a_pause() {
        let now = Instant::now();
        let mut health = Health::new(now);
        (0..3).for_each(|_| health.handle_failure(now));
        assert_eq!([now, now + PENALTY].map(|at| health.penalty(at)), [3, 0]);
        health.handle_success();
        assert_eq!(health.penalty(now), 0);
    }

    #[test]
    fn a_call_to_an_ejected_node_is_a_dead_end_only_with_somewhere_else_to_go() {
        let began = Instant::now();
        let at = |seconds| began + SECOND * seconds;
        let mut health = Health::new(began);
        assert!(!health.is_dead_end(at(100), began, true), "it is merely slow");
        health.set_condition(at(3), Condition::Silent);
        health.set_condition(at(4), Condition::Failing);
        assert_eq!([4, 5].map(|now| health.is_dead_end(at(now), began, true)), [false, true]);
        assert!(!health.is_dead_end(at(100), began, false));
    }
}
