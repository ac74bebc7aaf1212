//! How each kind of client is held and refused: the built-in table, and `[[profile]]` rules.

use std::sync::LazyLock;
use std::time::Duration;

use http::StatusCode;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatchPattern;

use super::values::{Pattern, Refusal, Span};
use crate::client::ItemErrors::{self, Drops, DropsForCreate, Reports, Retries, Retries429};
use crate::client::{Profile, RESEND_WINDOW};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ProfileRule {
    user_agent: Pattern,
    hold: Option<Span>,
    refusal: Option<Refusal>,
    drops_item_errors: Option<bool>,
    resend_window: Option<Span>,
}

const TOO_MANY: StatusCode = StatusCode::TOO_MANY_REQUESTS;
const UNAVAILABLE: StatusCode = StatusCode::SERVICE_UNAVAILABLE;
/// Re-send windows. Fluent Bit backs off for up to 2,000 s, rsyslog for 1,800 s, and Fluentd for as
/// long as the outage has lasted.
const HOUR: Duration = Duration::from_secs(60 * 60);
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// A longer one would overflow the clock.
const LONGEST_WINDOW: Duration = DAY.saturating_mul(365);

/// User-Agents, and how those clients handle errors under their default settings. Each hold ends a
/// little before that client's timeout.
const BUILT_IN: [(&[&str], Profile); 14] = [
    (&["Logstash/*"], Profile { splits_batches: true, ..profile(50, TOO_MANY, Retries) }),
    (&["Elastic-*beat*", "Elastic-Agent*"], profile(80, TOO_MANY, Retries)),
    (&["*OpenTelemetry*", "otelcol*"], profile(80, TOO_MANY, Retries429)),
    (&["Vector/*"], profile(50, TOO_MANY, Drops)),
    (&["Fluent-Bit*"], Profile { resend_window: HOUR, ..profile(600, TOO_MANY, Drops) }),
    (
        &["rsyslog*"],
        Profile { drops_refusals: true, resend_window: HOUR, ..profile(600, TOO_MANY, Drops) },
    ),
    (&["syslog-ng*"], profile(8, TOO_MANY, Drops)),
    (&["elastic-web-crawler*"], profile(8, TOO_MANY, Retries)),
    // Fluentd goes by the name of its Ruby client.
    (
        &["elastic*-ruby/*", "opensearch-ruby/*"],
        Profile {
            splits_batches: true,
            resend_window: DAY,
            ..profile(4, TOO_MANY, DropsForCreate)
        },
    ),
    (&["elasticsearch-py/*"], profile(8, TOO_MANY, Reports)),
    (&["opensearch-py/*"], profile(8, UNAVAILABLE, Reports)),
    (&["elastic*-js/*", "opensearch-js/*"], profile(25, UNAVAILABLE, Retries429)),
    // By default it retries nothing. If asked to, its ingester retries items, but only 429s, and
    // its transport retries whole requests. The hold fits the legacy transport's timeout of 30 s,
    // since the User-Agent does not tell it from Rest5, which has none.
    (&["elastic-java/*"], profile(25, TOO_MANY, Retries429)),
    // It has no timeout, but a caller's context often has. It retries a 503 and never a 429.
    (&["go-elasticsearch/*", "opensearch-go/*"], profile(25, UNAVAILABLE, Reports)),
];

const fn profile(hold_seconds: u64, refusal: StatusCode, item_errors: ItemErrors) -> Profile {
    let hold = Duration::from_secs(hold_seconds);
    Profile {
        hold,
        refusal,
        item_errors,
        splits_batches: false,
        drops_refusals: false,
        resend_window: RESEND_WINDOW,
    }
}

static PROFILES: LazyLock<Vec<(Pattern, Profile)>> = LazyLock::new(|| {
    let compile = |agent: &&str| Pattern(WildMatchPattern::new_case_insensitive(agent));
    (BUILT_IN.iter())
        .flat_map(|(agents, profile)| agents.iter().map(move |agent| (compile(agent), *profile)))
        .collect()
});

/// What the user's rule leaves out comes from the built-in profile.
pub fn profile_for(rules: &[ProfileRule], user_agent: &str) -> Profile {
    let built_in = PROFILES.iter().find(|(pattern, _)| pattern.0.matches(user_agent));
    let base = built_in.map(|(_, profile)| *profile).unwrap_or_default();
    let Some(rule) = rules.iter().find(|rule| rule.user_agent.0.matches(user_agent)) else {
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
        resend_window: rule
            .resend_window
            .as_ref()
            .map_or(base.resend_window, |it| it.0.min(LONGEST_WINDOW)),
    }
}
