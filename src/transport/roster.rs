//! Which of the nodes belong to the one cluster that the proxy serves. Pure.
//!
//! A node tells its cluster's id at `GET /`. The first node in the list to tell one decides the
//! cluster. That changes only when every member has told another id, or when one has and the rest
//! have stopped answering: the cluster was then rebuilt.
#![deny(clippy::disallowed_methods)]

use std::time::{Duration, Instant};

use foldhash::HashSet;

use crate::bulk::Digest;

/// While calls are made, the nodes are asked again this often.
const FRESH: Duration = Duration::from_secs(10);
/// After this, an address may have gone to another cluster, so calls wait for the answers.
const OUTDATED: Duration = Duration::from_secs(60);
/// How long refused credentials are not tried again. Each try is an entry in an audit log.
const REFUSAL_MEMORY: Duration = Duration::from_secs(10 * 60);
const MAX_REFUSED: usize = 64;
/// How long the remaining members must be silent before a rebuilt cluster is followed.
const REBUILD_SILENCE: Duration = Duration::from_secs(5);

pub type NodeId = u64;

/// What a node has said of its cluster.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub enum Told {
    #[default]
    Nothing,
    /// It answers, but does not show its cluster to the credentials that were used.
    Hidden,
    Cluster(String),
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Check {
    NotDue,
    InBackground,
    BeforeCall,
}

/// Whether a node may get calls, best first.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Role {
    Member,
    /// It hides its cluster while another node shows one. Used when no member is healthy.
    Standby,
    Unknown,
    Foreign,
}

#[derive(Clone, Default)]
struct Record {
    id: NodeId,
    told: Told,
    /// It was in the served cluster, and has told another id since.
    has_left: bool,
    silent_since: Option<Instant>,
}

impl Record {
    fn cluster(&self) -> Option<&String> {
        if let Told::Cluster(id) = &self.told { Some(id) } else { None }
    }
}

#[derive(Default)]
pub struct Roster {
    /// In the order in which they were first listed.
    nodes: Vec<Record>,
    served: Option<String>,
    /// When the latest check began. `None` if its answers no longer count.
    checked: Option<Instant>,
    /// The credentials to which no node has shown its cluster, and since when they are collected.
    refused: (HashSet<Digest>, Option<Instant>),
}

impl Roster {
    /// New nodes go last, so that the cluster changes only if none of its members stays.
    pub fn set_nodes(&mut self, ids: &[NodeId]) {
        self.nodes.retain(|node| ids.contains(&node.id));
        let served = self.served.as_ref();
        if self.is_blank()
            || served.is_some_and(|id| self.nodes.iter().all(|it| it.cluster() != Some(id)))
        {
            let nodes = self.nodes.iter().map(|it| Record { id: it.id, ..Record::default() });
            *self = Self { nodes: nodes.collect(), ..Self::default() };
        }
        for &id in ids {
            if self.nodes.iter().all(|node| node.id != id) {
                self.nodes.push(Record { id, ..Record::default() });
            }
        }
    }

    /// Whether no node has answered yet.
    pub fn is_blank(&self) -> bool {
        self.nodes.iter().all(|node| node.told == Told::Nothing)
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
    pub fn record(&mut self, asked: Instant, credentials: Digest, answers: Vec<(NodeId, Told)>) {
        if answers.iter().any(|(_, answer)| matches!(answer, Told::Cluster(_))) {
            self.checked = Some(asked);
        } else if answers.iter().any(|(_, answer)| *answer == Told::Hidden) {
            self.refused.0.insert(credentials);
            self.refused.1.get_or_insert(asked);
        }
        self.learn(asked, answers);
    }

    /// Takes in what some nodes have answered.
    pub fn learn(&mut self, now: Instant, answers: impl IntoIterator<Item = (NodeId, Told)>) {
        let served = self.served.clone();
        let is_member = |node: &Record| served.is_some() && node.cluster() == served.as_ref();
        for (id, answer) in answers {
            let Some(node) = self.nodes.iter_mut().find(|node| node.id == id) else { continue };
            node.silent_since = (answer == Told::Nothing).then(|| node.silent_since.unwrap_or(now));
            let was_member = node.has_left || is_member(node);
            if matches!(answer, Told::Cluster(_)) || node.told == Told::Nothing {
                node.told = answer;
            }
            node.has_left = was_member && !is_member(node);
        }
        let rebuilt = self.nodes.iter().find(|node| node.has_left && node.silent_since.is_none());
        let is_gone = |node: &Record| {
            rebuilt.is_some() && node.silent_since.is_some_and(|at| now >= at + REBUILD_SILENCE)
        };
        if self.nodes.iter().filter(|node| is_member(node)).all(is_gone) {
            self.served = rebuilt.into_iter().chain(&self.nodes).find_map(Record::cluster).cloned();
            for node in &mut self.nodes {
                node.has_left = false;
                if is_member(node) {
                    node.told = Told::Nothing;
                }
            }
        }
    }

    /// The next call has to wait for a check.
    pub fn outdate(&mut self) {
        self.checked = None;
    }

    /// Where no node shows its cluster, all that answer are taken to be in one.
    pub fn role(&self, id: NodeId) -> Role {
        let node = self.nodes.iter().find(|node| node.id == id);
        match (node.map_or(&Told::Nothing, |node| &node.told), &self.served) {
            (Told::Cluster(id), Some(served)) if id == served => Role::Member,
            (Told::Cluster(_), _) => Role::Foreign,
            (Told::Hidden, None) => Role::Member,
            (Told::Hidden, Some(_)) => Role::Standby,
            (Told::Nothing, _) => Role::Unknown,
        }
    }
}

#[cfg(test)]
#[allow(clippy::disallowed_methods)]
mod tests {
    use super::*;

    fn cluster(id: &str) -> Told {
        Told::Cluster(id.into())
    }

    fn two_nodes() -> Roster {
        let mut roster = Roster::default();
        roster.set_nodes(&[0, 1]);
        roster
    }

    fn of_both(answers: &[Told; 2]) -> Vec<(NodeId, Told)> {
        (0..).zip(answers.clone()).collect()
    }

    #[test]
    fn a_new_list_changes_the_cluster_only_if_it_keeps_no_member() {
        for (list, role) in [([2, 1], Role::Foreign), ([2, 3], Role::Member)] {
            let (now, mut roster) = (Instant::now(), two_nodes());
            roster.learn(now, of_both(&[cluster("a"), cluster("a")]));
            roster.set_nodes(&list);
            roster.learn(now, [(2, cluster("b"))]);
            assert_eq!(roster.role(2), role);
        }
    }

    #[test]
    fn the_cluster_changes_only_once_no_node_was_last_seen_in_it() {
        let (now, mut roster) = (Instant::now(), two_nodes());
        for (answers, members) in [
            ([Told::Hidden, Told::Nothing], [true, false]),
            ([Told::Hidden, Told::Hidden], [true, true]),
            ([cluster("a"), cluster("b")], [true, false]),
            ([Told::Nothing, cluster("b")], [true, false]),
            ([Told::Hidden, Told::Hidden], [true, false]),
            ([cluster("b"), cluster("b")], [true, true]),
            ([cluster("a"), cluster("b")], [false, true]),
        ] {
            roster.record(now, Digest::default(), of_both(&answers));
            assert_eq!(
                [0, 1].map(|node| roster.role(node) == Role::Member),
                members,
                "{answers:?}"
            );
        }
    }

    #[test]
    fn a_silent_cluster_is_given_up_only_for_one_that_a_member_has_moved_to() {
        for (first, role) in [("a", Role::Member), ("b", Role::Foreign)] {
            let (now, mut roster) = (Instant::now(), two_nodes());
            roster.learn(now, [(0, cluster("a")), (1, cluster(first))]);
            for (at, role) in [(now, Role::Foreign), (now + REBUILD_SILENCE, role)] {
                roster.learn(at, [(0, Told::Nothing), (1, cluster("b"))]);
                assert_eq!(roster.role(1), role);
            }
        }
    }

    #[test]
    fn credentials_that_were_refused_are_not_tried_again_but_others_are() {
        let (now, mut roster) = (Instant::now(), two_nodes());
        let [wrong, right] = [b"wrong", b"right"].map(|name| Digest::of([&name[..]]));
        roster.record(now, wrong, of_both(&[Told::Hidden, Told::Hidden]));
        assert_eq!(roster.check_for(now, || wrong), Check::NotDue);
        assert_eq!(roster.check_for(now, || right), Check::BeforeCall);

        roster.record(now, right, of_both(&[cluster("a"), cluster("a")]));
        let checks = [now, now + FRESH, now + OUTDATED].map(|at| roster.check_for(at, || right));
        assert_eq!(checks, [Check::NotDue, Check::InBackground, Check::BeforeCall]);
    }
}
