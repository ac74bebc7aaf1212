//! Settings that apply by pattern: to indices, to clients and to kinds of client. The first match wins.

use std::sync::LazyLock;
use std::time::Duration;

use http::StatusCode;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatchPattern;

use super::index_rules::IndexRule;
use super::layer::Layer;
use super::values::{Count, Header, Pattern, Refusal, Span};
use crate::bulk::{Actions, Digest, Harmless, Target};
use crate::client::ItemErrors::Drops;
use crate::client::ItemErrors::DropsForCreate;
use crate::client::ItemErrors::Reports;
use crate::client::ItemErrors::Retries;
use crate::client::ItemErrors::Retries429;
use crate::client::{Cap, ItemErrors, Profile, Share};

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

impl ShareRule {
    /// Of two rules with the same patterns only the first ever applies, so they name a rule.
    fn key(&self) -> Digest {
        let patterns = [&self.client, &self.index]
            .map(|pattern| pattern.as_ref().map(|it| it.0.pattern()).unwrap_or_default());
        Digest::of(patterns.iter().map(String::as_bytes))
    }
}

impl Rules {
    pub fn share(&self, client: &str, actions: &Actions) -> Share {
        let matches = |pattern: &Option<Pattern>, name: &str| {
            pattern.as_ref().is_none_or(|it| it.0.matches(name))
        };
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

/// User-Agents, and how those clients take bad news under their default settings. Each hold ends a
/// little before that client's timeout.
const BUILT_IN: [(&[&str], Profile); 13] = [
    (&["Logstash/*"], Profile { splits_batches: true, ..profile(50, TOO_MANY, Retries) }),
    (&["Elastic-*beat*", "Elastic-Agent*"], profile(80, TOO_MANY, Retries)),
    (&["*OpenTelemetry*", "otelcol*"], profile(80, TOO_MANY, Retries429)),
    (&["Vector/*"], profile(50, TOO_MANY, Drops)),
    (&["Fluent-Bit*"], profile(600, TOO_MANY, Drops)),
    (&["rsyslog*"], Profile { drops_refusals: true, ..profile(600, TOO_MANY, Drops) }),
    (&["syslog-ng*"], profile(8, TOO_MANY, Drops)),
    (&["elastic-web-crawler*"], profile(8, TOO_MANY, Retries)),
    // Fluentd goes by the name of its Ruby client.
    (
        &["elastic*-ruby/*", "opensearch-ruby/*"],
        Profile { splits_batches: true, ..profile(4, TOO_MANY, DropsForCreate) },
    ),
    (&["elasticsearch-py/*"], profile(8, TOO_MANY, Reports)),
    (&["opensearch-py/*"], profile(8, UNAVAILABLE, Reports)),
    (&["elastic*-js/*", "opensearch-js/*"], profile(25, UNAVAILABLE, Retries429)),
    (&["go-elasticsearch/*", "opensearch-go/*"], profile(25, UNAVAILABLE, Reports)),
];

const fn profile(hold_seconds: u64, refusal: StatusCode, item_errors: ItemErrors) -> Profile {
    let hold = Duration::from_secs(hold_seconds);
    Profile { hold, refusal, item_errors, splits_batches: false, drops_refusals: false }
}

static PROFILES: LazyLock<Vec<(Pattern, Profile)>> = LazyLock::new(|| {
    let compile = |agent: &&str| Pattern(WildMatchPattern::new_case_insensitive(agent));
    (BUILT_IN.iter())
        .flat_map(|(agents, profile)| agents.iter().map(move |agent| (compile(agent), *profile)))
        .collect()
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
            item_errors: match rule.drops_item_errors {
                Some(true) => Drops,
                Some(false) => Retries,
                None => base.item_errors,
            },
            splits_batches: base.splits_batches,
            drops_refusals: base.drops_refusals && rule.refusal.is_none(),
        }
    }
}
