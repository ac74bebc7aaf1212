//! Layer: has all nodes checked when that is due, so that calls go to only one cluster.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::call::{Call, Next, Outcome};
use super::checks::{Checks, Login};
use super::connect::CONNECT_TIMEOUT;
use super::roster::Check;

/// The timeout of a check that calls are waiting for. Some clients leave after 5 s.
const BLOCKING_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn call(checks: Arc<Checks>, call: Call, next: impl Next) -> Outcome {
    let nodes = &checks.nodes;
    if nodes.is_single() {
        return next.run(call).await;
    }
    if nodes.is_cut_off() {
        // The call will go to an ejected node, which may be back in another cluster.
        nodes.roster.lock().outdate();
    }
    let login = || checks.login().unwrap_or_else(|| Login::of(&call));
    let due = || nodes.roster.lock().check_for(Instant::now(), || login().digest());
    match due() {
        Check::NotDue => {}
        Check::InBackground => {
            if let Ok(round) = checks.round.clone().try_lock_owned() {
                let (checks, login) = (checks.clone(), login());
                tokio::spawn(async move {
                    checks.check_all(login, CONNECT_TIMEOUT).await;
                    drop(round);
                });
            }
        }
        Check::BeforeCall => {
            let since = Instant::now();
            let mut last_unanswered = checks.round.lock().await;
            // If no node answered the check that this call has waited for, none will now.
            if due() == Check::BeforeCall && last_unanswered.is_none_or(|at| at < since) {
                let is_answered = checks.check_all(login(), BLOCKING_TIMEOUT).await;
                *last_unanswered = (!is_answered).then(Instant::now);
            }
        }
    }
    next.run(call).await
}
