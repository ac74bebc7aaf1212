//! Settings that apply by pattern: to indices, to clients and to kinds of client. The first match wins.

use std::time::Duration;

use http::StatusCode;
use serde::Deserialize;
use wildmatch::WildMatchPattern;

use super::values::{Count, Pattern, Refusal, Span};
use crate::bulk::{Actions, Target};
use crate::engine::{Cap, Profile, Share};

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Ids {
    /// Where a look-up shows that it is safe.
    #[default]
    Auto,
    Always,
    Never,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IndexRule {
    pattern: Pattern,
    ids: Ids,
}

#[derive(Clone, Debug, Default)]
pub struct IndexRules {
    pub(super) rules: Vec<IndexRule>,
    pub(super) steered: Vec<Pattern>,
}

impl IndexRules {
    pub fn ids(&self, target: &str) -> Ids {
        let rule = self.rules.iter().find(|rule| rule.pattern.0.matches(target));
        rule.map(|rule| rule.ids).unwrap_or_default()
    }

    pub fn is_steered(&self, target: &str) -> bool {
        self.steered.iter().any(|pattern| pattern.0.matches(target))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ShareRule {
    client: Option<Pattern>,
    index: Option<Pattern>,
    weight: Option<Count>,
    /// Documents per second, for all that the rule matches together.
    rate: Option<Count>,
}

#[derive(Clone, Debug)]
pub struct Shares(pub(super) Vec<ShareRule>);

impl Shares {
    pub fn of(&self, client: &str, actions: &Actions) -> Share {
        let matches = |pattern: &Option<Pattern>, name: &str| {
            pattern.as_ref().is_none_or(|it| it.0.matches(name))
        };
        let apply = |(number, rule): (usize, &ShareRule)| {
            let is_matched = |target: &Target| matches(&rule.index, &target.name);
            let matched: Vec<bool> = actions.targets.iter().map(is_matched).collect();
            let documents = actions.list.iter().filter(|action| matched[action.target()]).count();
            // A request that is not understood counts as one document, of no index.
            let cost = |rate: &Count| Duration::from_secs(documents.max(1) as u64) / rate.0 as u32;
            (documents > 0 || rule.index.is_none()).then(|| Share {
                weight: rule.weight.as_ref().map_or(1, |weight| weight.0 as u32),
                cap: rule.rate.as_ref().map(|rate| Cap { rule: number, cost: cost(rate) }),
            })
        };
        let mut rules = self.0.iter().enumerate().filter(|(_, rule)| matches(&rule.client, client));
        rules.find_map(apply).unwrap_or_default()
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProfileRule {
    user_agent: Pattern,
    hold: Option<Span>,
    refusal: Option<Refusal>,
    drops_item_errors: Option<bool>,
}

const TOO_MANY: StatusCode = StatusCode::TOO_MANY_REQUESTS;
const UNAVAILABLE: StatusCode = StatusCode::SERVICE_UNAVAILABLE;
const RETRIES_ITEMS: bool = false;
const DROPS_ITEMS: bool = true;

/// User-Agent, seconds of hold, the refusal that it retries, and what it does with item errors.
/// Each hold ends a little before that client's default timeout.
const BUILT_IN: [(&str, u64, StatusCode, bool); 18] = [
    ("Logstash/*", 50, TOO_MANY, RETRIES_ITEMS),
    ("Elastic-*beat*", 80, TOO_MANY, RETRIES_ITEMS),
    ("Elastic-Agent*", 80, TOO_MANY, RETRIES_ITEMS),
    ("*OpenTelemetry*", 80, TOO_MANY, RETRIES_ITEMS),
    ("otelcol*", 80, TOO_MANY, RETRIES_ITEMS),
    ("Vector/*", 50, TOO_MANY, DROPS_ITEMS),
    ("Fluent-Bit*", 600, TOO_MANY, DROPS_ITEMS),
    ("rsyslog*", 600, TOO_MANY, DROPS_ITEMS),
    ("syslog-ng*", 8, TOO_MANY, DROPS_ITEMS),
    ("elastic-web-crawler*", 8, TOO_MANY, RETRIES_ITEMS),
    // Fluentd goes by the name of its Ruby client.
    ("elastic*-ruby/*", 4, TOO_MANY, DROPS_ITEMS),
    ("opensearch-ruby/*", 4, TOO_MANY, DROPS_ITEMS),
    ("elasticsearch-py/*", 8, TOO_MANY, DROPS_ITEMS),
    ("opensearch-py/*", 8, UNAVAILABLE, DROPS_ITEMS),
    ("elastic*-js/*", 25, UNAVAILABLE, RETRIES_ITEMS),
    ("opensearch-js/*", 25, UNAVAILABLE, RETRIES_ITEMS),
    ("go-elasticsearch/*", 25, UNAVAILABLE, DROPS_ITEMS),
    ("opensearch-go/*", 25, UNAVAILABLE, DROPS_ITEMS),
];

#[derive(Clone, Debug)]
pub struct Profiles {
    own: Vec<ProfileRule>,
    built_in: Vec<(Pattern, Profile)>,
}

impl Profiles {
    pub(super) fn new(own: Vec<ProfileRule>) -> Self {
        let built_in = BUILT_IN.map(|(user_agent, seconds, refusal, drops_item_errors)| {
            let profile =
                Profile { hold: Duration::from_secs(seconds), refusal, drops_item_errors };
            (Pattern(WildMatchPattern::new_case_insensitive(user_agent)), profile)
        });
        Self { own, built_in: built_in.into() }
    }

    /// What the user's rule leaves out comes from the built-in profile.
    pub fn of(&self, user_agent: &str) -> Profile {
        let built_in = self.built_in.iter().find(|(pattern, _)| pattern.0.matches(user_agent));
        let base = built_in.map(|(_, profile)| *profile).unwrap_or_default();
        let Some(rule) = self.own.iter().find(|rule| rule.user_agent.0.matches(user_agent)) else {
            return base;
        };
        Profile {
            hold: rule.hold.as_ref().map_or(base.hold, |hold| hold.0),
            refusal: rule.refusal.as_ref().map_or(base.refusal, |refusal| refusal.0),
            drops_item_errors: rule.drops_item_errors.unwrap_or(base.drops_item_errors),
        }
    }
}
