//! Which of the configured nodes belong to the one cluster that the proxy serves. Pure.
//!
//! A node tells its cluster's id at `GET /`. The first node in the list to tell one decides the
//! cluster, which then stays for as long as it is the last that any node has told.
#![deny(clippy::disallowed_methods)]

use std::time::{Duration, Instant};

use foldhash::HashSet;

use crate::bulk::Digest;

/// While calls are made, the nodes are asked again this often.
const FRESH: Duration = Duration::from_secs(10);
/// After this, an address may have gone to another cluster, so calls wait for the answers.
const OUTDATED: Duration = Duration::from_secs(60);
/// Each refused call is an entry in an audit log.
const REFUSAL_MEMORY: Duration = Duration::from_secs(10 * 60);
const MAX_REFUSED: usize = 64;

/// What a node has said of its cluster.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub(super) enum Told {
    #[default]
    Nothing,
    /// It answers, but does not show its cluster to the credentials that were used.
    Hidden,
    Cluster(String),
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Check {
    NotDue,
    InBackground,
    BeforeCall,
}

pub(super) struct Membership {
    /// In the order of the nodes.
    told: Vec<Told>,
    served: Option<String>,
    /// When the latest check began. `None` if its answers no longer count.
    checked: Option<Instant>,
    /// The credentials to which no node has shown its cluster, and since when they are collected.
    refused: (HashSet<Digest>, Option<Instant>),
}

impl Membership {
    pub fn new(nodes: usize) -> Self {
        let told = vec![Told::Nothing; nodes];
        Self { told, served: None, checked: None, refused: Default::default() }
    }

    /// Whether a call with these credentials should have the nodes asked.
    pub fn check_for(&mut self, now: Instant, credentials: impl FnOnce() -> Digest) -> Check {
        let is_older = |age| self.checked.is_none_or(|checked| now >= checked + age);
        let check = match &self.served {
            Some(_) if !is_older(FRESH) => return Check::NotDue,
            Some(_) if !is_older(OUTDATED) => Check::InBackground,
            _ => Check::BeforeCall,
        };
        if self.refused.1.is_some_and(|since| now >= since + REFUSAL_MEMORY) {
            self.refused = Default::default();
        }
        match self.refused.0.len() >= MAX_REFUSED || self.refused.0.contains(&credentials()) {
            true => Check::NotDue,
            false => check,
        }
    }

    /// Takes in the answers of a check of all nodes, which began at `asked`.
    pub fn record(&mut self, asked: Instant, credentials: Digest, answers: Vec<Told>) {
        if answers.iter().any(|answer| matches!(answer, Told::Cluster(_))) {
            self.checked = Some(asked);
        } else if answers.contains(&Told::Hidden) {
            self.refused.0.insert(credentials);
            self.refused.1.get_or_insert(asked);
        }
        self.learn(answers.into_iter().enumerate());
    }

    /// Takes in what some nodes have answered, each with its position.
    pub fn learn(&mut self, answers: impl IntoIterator<Item = (usize, Told)>) {
        for (node, answer) in answers {
            if matches!(answer, Told::Cluster(_)) || self.told[node] == Told::Nothing {
                self.told[node] = answer;
            }
        }
        let clusters = || {
            self.told.iter().filter_map(|told| match told {
                Told::Cluster(id) => Some(id),
                _ => None,
            })
        };
        if !clusters().any(|id| Some(id) == self.served.as_ref()) {
            self.served = clusters().next().cloned();
        }
    }

    /// The next call has to wait for a check.
    pub fn outdate(&mut self) {
        self.checked = None;
    }

    /// Where no node shows its cluster, all that answer are taken to be in one.
    pub fn is_member(&self, node: usize) -> bool {
        match &self.told[node] {
            Told::Cluster(id) => Some(id) == self.served.as_ref(),
            Told::Hidden => self.served.is_none(),
            Told::Nothing => false,
        }
    }

    pub fn is_foreign(&self, node: usize) -> bool {
        matches!(self.told[node], Told::Cluster(_)) && !self.is_member(node)
    }
}

#[cfg(test)]
#[allow(clippy::disallowed_methods)]
mod tests {
    use super::*;

    #[test]
    fn the_cluster_changes_only_once_no_node_was_last_seen_in_it() {
        let (now, mut membership) = (Instant::now(), Membership::new(2));
        let cluster = |id: &str| Told::Cluster(id.into());
        for (answers, members) in [
            ([Told::Hidden, Told::Nothing], [true, false]),
            ([Told::Hidden, Told::Hidden], [true, true]),
            ([cluster("a"), cluster("b")], [true, false]),
            ([Told::Nothing, cluster("b")], [true, false]),
            ([Told::Hidden, Told::Hidden], [true, false]),
            ([cluster("b"), cluster("b")], [true, true]),
            ([cluster("a"), cluster("b")], [false, true]),
        ] {
            membership.record(now, Digest::default(), answers.to_vec());
            assert_eq!([0, 1].map(|node| membership.is_member(node)), members, "{answers:?}");
        }
    }

    #[test]
    fn credentials_that_were_refused_are_not_tried_again_but_others_are() {
        let (now, mut membership) = (Instant::now(), Membership::new(2));
        let [wrong, right] = [b"wrong", b"right"].map(|name| Digest::of([&name[..]]));
        membership.record(now, wrong, vec![Told::Hidden; 2]);
        assert_eq!(membership.check_for(now, || wrong), Check::NotDue);
        assert_eq!(membership.check_for(now, || right), Check::BeforeCall);

        membership.record(now, right, vec![Told::Cluster("a".into()); 2]);
        let checks =
            [now, now + FRESH, now + OUTDATED].map(|at| membership.check_for(at, || right));
        assert_eq!(checks, [Check::NotDue, Check::InBackground, Check::BeforeCall]);
    }
}
