//! Settings that apply by pattern, to indices and to clients. The first match wins.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatchPattern;

use super::profiles::{ProfileRule, profile_for};
use super::values::{Count, Pattern, Span, Switch};
use crate::bulk::{Actions, Digest, Harmless, Target};
use crate::client::{Cap, Profile, Share};

/// The settings that a reload changes.
#[derive(Debug, Default)]
pub struct Rules {
    pub harmless: Harmless,
    pub(super) steer: Vec<Pattern>,
    pub(super) spool: Vec<Pattern>,
    pub(super) index: Vec<IndexRule>,
    pub(super) profile: Vec<ProfileRule>,
    pub(super) share: Vec<ShareRule>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct IndexRule {
    pattern: Pattern,
    ids: Option<Ids>,
    spool: Option<SpoolMode>,
    dead_letters: Option<Switch>,
    by_query_tasks: Option<Count>,
    by_query_rate: Option<Count>,
    search_lease: Option<Span>,
    lease_ends_on_write: Option<Switch>,
    partial_results: Option<PartialResults>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Ids {
    /// Where a look-up shows that it is safe.
    #[default]
    Auto,
    Always,
    /// From a hash of the source, unless a look-up shows that the index cannot take them.
    Content,
    Never,
}

/// When a write is answered from the disk.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SpoolMode {
    #[default]
    Never,
    /// Once its client's hold has run out.
    Fallback,
    Always,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum PartialResults {
    Flag,
    Error,
}

/// All tasks under one rule share its limit on running tasks and its rate.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct ByQueryRule {
    number: usize,
    pub tasks: Option<usize>,
    /// Documents per second.
    pub rate: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct LeaseRule {
    pub time: Duration,
    pub ends_on_write: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ShareRule {
    client: Option<Pattern>,
    index: Option<Pattern>,
    weight: Option<Count>,
    /// Documents per second, for all that the rule matches together.
    rate: Option<Count>,
}

impl ShareRule {
    /// Of two rules with the same patterns only the first ever applies, so they name a rule.
    fn key(&self) -> Digest {
        let patterns = [&self.client, &self.index]
            .map(|pattern| pattern.as_ref().map(|it| it.0.pattern()).unwrap_or_default());
        Digest::of(patterns.iter().map(String::as_bytes))
    }
}

/// Where a function takes `names`, they have commas between them, as in a URL.
impl Rules {
    /// The value from the first `[[index]]` rule that matches `name` and has the key.
    fn first<T>(&self, name: &str, key: impl Fn(&IndexRule) -> Option<T>) -> Option<T> {
        self.index.iter().find_map(|rule| key(rule).filter(|_| rule.pattern.0.matches(name)))
    }

    pub fn ids(&self, target: &str) -> Ids {
        self.first(target, |rule| rule.ids).unwrap_or_default()
    }

    /// The patterns of the rules with `ids = "content"`.
    pub fn with_content_ids(&self) -> impl Iterator<Item = String> {
        let rules = self.index.iter().filter(|rule| rule.ids == Some(Ids::Content));
        rules.map(|rule| rule.pattern.0.pattern())
    }

    pub fn is_steered(&self, target: &str) -> bool {
        self.steer.iter().any(|pattern| pattern.0.matches(target))
    }

    pub fn spool(&self, target: &str) -> SpoolMode {
        let is_listed = || self.spool.iter().any(|pattern| pattern.0.matches(target));
        self.first(target, |rule| rule.spool)
            .or_else(|| is_listed().then_some(SpoolMode::Always))
            .unwrap_or_default()
    }

    /// The patterns that are spooled, each with when.
    pub fn spooled(&self) -> impl Iterator<Item = (&Pattern, SpoolMode)> {
        let rules = self.index.iter().filter_map(|rule| Some((&rule.pattern, rule.spool?)));
        let listed = self.spool.iter().map(|pattern| (pattern, SpoolMode::Always));
        rules.filter(|(_, mode)| *mode != SpoolMode::Never).chain(listed)
    }

    /// Whether the refused actions of ordinary writes become dead letters too.
    pub fn keeps_dead_letters(&self, target: &str) -> bool {
        self.first(target, |rule| rule.dead_letters).is_some_and(|it| it.0)
    }

    pub fn needs_data_dir(&self) -> bool {
        self.spooled().next().is_some()
            || self.index.iter().any(|rule| rule.dead_letters.is_some_and(|it| it.0))
    }

    pub fn is_strict(&self, names: &str) -> bool {
        names.split(',').any(|name| {
            self.first(name, |rule| rule.partial_results) == Some(PartialResults::Error)
        })
    }

    /// Every name must have a lease, and the most cautious terms hold.
    pub fn lease(&self, names: &str) -> Option<LeaseRule> {
        let mut lease = LeaseRule { time: Duration::MAX, ends_on_write: false };
        for name in names.split(',') {
            let time = self.first(name, |rule| rule.search_lease).filter(|it| !it.0.is_zero())?;
            let ends_on_write = self.first(name, |rule| rule.lease_ends_on_write);
            lease.time = lease.time.min(time.0);
            lease.ends_on_write |= ends_on_write.is_none_or(|it| it.0);
        }
        Some(lease)
    }

    /// A call on `*` also reaches the indices of a narrower rule.
    pub fn by_query(&self, names: &str) -> Option<ByQueryRule> {
        let reaches = |pattern: &Pattern, name: &str| {
            name == "_all"
                || pattern.0.matches(name)
                || (name.contains('*')
                    && WildMatchPattern::<'*', '\0'>::new(name).matches(&pattern.0.pattern()))
        };
        self.index.iter().enumerate().find_map(|(number, rule)| {
            let (tasks, rate) =
                (rule.by_query_tasks.map(|it| it.0), rule.by_query_rate.map(|it| it.0));
            (tasks.or(rate).is_some() && names.split(',').any(|name| reaches(&rule.pattern, name)))
                .then_some(ByQueryRule { number, tasks, rate })
        })
    }

    pub fn profile(&self, user_agent: &str) -> Profile {
        profile_for(&self.profile, user_agent)
    }

    /// The cap on a client's requests that name only `target`, in documents per second.
    pub fn rate(&self, client: &str, target: &str) -> Option<usize> {
        let applies =
            |rule: &&ShareRule| matches(&rule.client, client) && matches(&rule.index, target);
        Some(self.share.iter().find(applies)?.rate?.0)
    }

    pub fn share(&self, client: &str, actions: &Actions) -> Share {
        let apply = |rule: &ShareRule| {
            let is_matched = |target: &Target| matches(&rule.index, &target.name);
            let matched: Vec<bool> = actions.targets.iter().map(is_matched).collect();
            let documents = actions.list.iter().filter(|action| matched[action.target()]).count();
            // A request that is not understood counts as one document, of no index.
            let cap = |rate: Count| Cap {
                rule: rule.key(),
                rate: rate.0 as u32,
                documents: documents.max(1) as u32,
            };
            (documents > 0 || rule.index.is_none()).then(|| Share {
                weight: rule.weight.as_ref().map_or(1, |weight| weight.0 as u32),
                cap: rule.rate.map(cap),
            })
        };
        let mut rules = self.share.iter().filter(|rule| matches(&rule.client, client));
        rules.find_map(apply).unwrap_or_default()
    }
}

/// A rule without a pattern is for all names.
fn matches(pattern: &Option<Pattern>, name: &str) -> bool {
    pattern.as_ref().is_none_or(|it| it.0.matches(name))
}
