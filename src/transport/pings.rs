//! Tells a silent node, and a silent path to it, from a slow call. Pure.
//!
//! A node answers a ping without queueing it, so a slow cluster still answers pings. A paused node
//! answers none, and then all at once. A ping that stays unanswered after a later one was answered
//! is *lost*: some connections lead nowhere while others work, as after a firewall has forgotten
//! them, or behind a load balancer with a hung node.
#![deny(clippy::disallowed_methods)]

use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_secs(5);
/// While a ping is unanswered, or a call is overdue and the node is quiet.
const SHORT_INTERVAL: Duration = Duration::from_secs(2);
/// A node is quiet if it has answered nothing for this long.
const QUIET: Duration = Duration::from_secs(1);
/// How long a ping is awaited before the node counts as silent, or an overtaken ping as lost.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long a call counts as overdue after it last said so.
const OVERDUE_MEMORY: Duration = Duration::from_millis(1500);
/// A new connection costs the node a TLS handshake, so pings on them draw on a token bucket.
const NEW_BURST: u32 = 6;
const NEW_REFILL: Duration = Duration::from_secs(10);
const NEW_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Ping {
    sent: Instant,
    pub connection: Connection,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Connection {
    /// That of the last ping, if it is free. It shares the fate of the calls' older connections.
    Kept,
    /// A load balancer may give it to another node.
    New,
}

pub struct Pings {
    /// Oldest first, each with the time at which a later one was answered.
    unanswered: Vec<(Ping, Option<Instant>)>,
    last_sent: Option<Instant>,
    /// A gateway may swallow every ping, so they prove nothing until one has been answered.
    are_answered: bool,
    last_reply: Option<Instant>,
    last_loss: Option<Instant>,
    overdue_until: Instant,
    new_wanted_until: Instant,
    /// When the token bucket is full again.
    refilled: Instant,
}

impl Pings {
    pub fn new(now: Instant) -> Self {
        Self {
            unanswered: Vec::new(),
            last_sent: None,
            are_answered: false,
            last_reply: None,
            last_loss: None,
            overdue_until: now,
            new_wanted_until: now,
            refilled: now,
        }
    }

    pub fn handle_reply(&mut self, now: Instant) {
        self.last_reply = Some(now);
    }

    pub fn has_replied_since(&self, since: Instant) -> bool {
        self.last_reply.is_some_and(|at| at >= since)
    }

    pub fn handle_overdue(&mut self, now: Instant) {
        self.overdue_until = now + OVERDUE_MEMORY;
    }

    pub fn want_new_connections(&mut self, now: Instant) {
        self.new_wanted_until = now + OVERDUE_MEMORY;
    }

    /// The ping to send now. [`Self::handle_ended`] must follow.
    pub fn poll_ping(&mut self, now: Instant) -> Option<Ping> {
        let is_past = |wait| self.last_sent.is_none_or(|sent| now >= sent + wait);
        let is_quiet = self.last_reply.is_none_or(|at| now >= at + QUIET);
        let is_urgent = self.are_answered
            && (!self.unanswered.is_empty() || (now < self.overdue_until && is_quiet));
        let has_token = self.refilled <= now + NEW_REFILL * (NEW_BURST - 1);
        let wants_new = self.are_answered && now < self.new_wanted_until && has_token;
        let connection = if wants_new && is_past(NEW_INTERVAL) {
            self.refilled = self.refilled.max(now) + NEW_REFILL;
            Connection::New
        } else if is_past(if is_urgent { SHORT_INTERVAL } else { INTERVAL }) {
            Connection::Kept
        } else {
            return None;
        };
        let ping = Ping { sent: now, connection };
        self.last_sent = Some(now);
        self.unanswered.extend(self.are_answered.then_some((ping, None)));
        Some(ping)
    }

    pub fn handle_ended(&mut self, now: Instant, ping: Ping, is_answered: bool) {
        self.unanswered.retain(|(other, _)| *other != ping);
        if is_answered {
            self.are_answered = true;
            self.handle_reply(now);
            for (_, overtaken) in self.unanswered.iter_mut().filter(|it| it.0.sent < ping.sent) {
                overtaken.get_or_insert(now);
            }
        }
    }

    /// Whether a ping has just been found lost.
    pub fn poll_loss(&mut self, now: Instant) -> bool {
        let before = self.unanswered.len();
        self.unanswered.retain(|(_, overtaken)| overtaken.is_none_or(|at| now < at + PATIENCE));
        let is_loss = self.unanswered.len() < before;
        if is_loss {
            self.last_loss = Some(now);
        }
        is_loss
    }

    pub fn was_lost_since(&self, since: Instant) -> bool {
        self.last_loss.is_some_and(|at| at > since)
    }

    pub fn is_silent(&self, now: Instant) -> bool {
        let is_ignored = |sent| now >= sent + PATIENCE && !self.has_replied_since(sent);
        self.unanswered.iter().any(|(ping, _)| is_ignored(ping.sent))
    }
}

#[cfg(test)]
#[allow(clippy::disallowed_methods)]
mod tests {
    use super::*;

    /// Pings of which the first was answered at second 0, and the time at each second.
    fn answered_once() -> (Pings, impl Fn(u64) -> Instant) {
        let start = Instant::now();
        let mut pings = Pings::new(start);
        let first = pings.poll_ping(start).unwrap();
        pings.handle_ended(start, first, true);
        (pings, move |seconds| start + Duration::from_secs(seconds))
    }

    #[test]
    fn a_pause_is_silence_but_no_loss() {
        let (mut pings, at) = answered_once();
        let sent = [5, 7].map(|second| pings.poll_ping(at(second)).unwrap());
        assert_eq!([6, 7].map(|second| pings.is_silent(at(second))), [false, true]);
        pings.handle_ended(at(8), sent[1], true);
        assert!(!pings.poll_loss(at(9)));
        pings.handle_ended(at(9), sent[0], true);
        assert!(!pings.poll_loss(at(20)) && !pings.is_silent(at(20)));
    }

    #[test]
    fn an_overtaken_ping_is_lost_and_casts_doubt_on_earlier_calls_only() {
        let (mut pings, at) = answered_once();
        let sent = [5, 7].map(|second| pings.poll_ping(at(second)).unwrap());
        pings.handle_ended(at(7), sent[1], true);
        assert_eq!([8, 9, 10].map(|second| pings.poll_loss(at(second))), [false, true, false]);
        assert_eq!([8, 10].map(|second| pings.was_lost_since(at(second))), [true, false]);
    }

    #[test]
    fn pings_that_are_never_answered_prove_nothing() {
        let now = Instant::now();
        let mut pings = Pings::new(now);
        pings.poll_ping(now).unwrap();
        assert!(!pings.is_silent(now + INTERVAL));
    }

    #[test]
    fn ten_slow_minutes_take_few_pings_and_fewer_connections() {
        let (mut pings, at) = answered_once();
        let mut sent = Vec::new();
        for now in (1..=600).map(at) {
            pings.handle_overdue(now);
            pings.want_new_connections(now);
            if let Some(ping) = pings.poll_ping(now) {
                pings.handle_ended(now, ping, true);
                sent.push(ping.connection);
            }
        }
        assert_eq!(sent.iter().filter(|it| **it == Connection::New).count(), 65);
        assert!(sent.len() <= 310, "{}", sent.len());
    }
}
