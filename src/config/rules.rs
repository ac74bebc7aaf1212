//! Settings that apply by pattern: to indices, to clients and to kinds of client. The first match wins.

use std::sync::LazyLock;
use std::time::Duration;

use http::StatusCode;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatchPattern;

use super::Layer;
use super::index_rules::IndexRule;
use super::values::{Count, Header, Pattern, Refusal, Span};
use crate::bulk::{Actions, Harmless, Target};
use crate::engine::{Cap, Profile, Share};

/// The settings that a reload changes.
#[derive(Debug, Serialize)]
pub struct Rules {
    pub(super) steer: Vec<Pattern>,
    harmless_header: Vec<Header>,
    #[serde(skip)]
    pub harmless: Harmless,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) index: Vec<IndexRule>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    profile: Vec<ProfileRule>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    share: Vec<ShareRule>,
}

impl Rules {
    pub(super) fn new(layer: Layer) -> Self {
        let harmless_header = layer.harmless_header.unwrap_or_default();
        let configured = harmless_header.iter().map(|name| name.0.clone()).collect();
        Self {
            steer: layer.steer.unwrap_or_default(),
            harmless_header,
            harmless: Harmless { configured },
            index: layer.index,
            profile: layer.profile,
            share: layer.share,
        }
    }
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

impl Rules {
    pub fn share(&self, client: &str, actions: &Actions) -> Share {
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
        let mut rules =
            self.share.iter().enumerate().filter(|(_, rule)| matches(&rule.client, client));
        rules.find_map(apply).unwrap_or_default()
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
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

static PROFILES: LazyLock<Vec<(Pattern, Profile)>> = LazyLock::new(|| {
    let profiles = BUILT_IN.map(|(user_agent, seconds, refusal, drops_item_errors)| {
        let profile = Profile { hold: Duration::from_secs(seconds), refusal, drops_item_errors };
        (Pattern(WildMatchPattern::new_case_insensitive(user_agent)), profile)
    });
    profiles.into()
});

impl Rules {
    /// What the user's rule leaves out comes from the built-in profile.
    pub fn profile(&self, user_agent: &str) -> Profile {
        let built_in = PROFILES.iter().find(|(pattern, _)| pattern.0.matches(user_agent));
        let base = built_in.map(|(_, profile)| *profile).unwrap_or_default();
        let Some(rule) = self.profile.iter().find(|rule| rule.user_agent.0.matches(user_agent))
        else {
            return base;
        };
        Profile {
            hold: rule.hold.as_ref().map_or(base.hold, |hold| hold.0),
            refusal: rule.refusal.as_ref().map_or(base.refusal, |refusal| refusal.0),
            drops_item_errors: rule.drops_item_errors.unwrap_or(base.drops_item_errors),
        }
    }
}
