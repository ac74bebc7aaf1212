//! Decides whether a request that did not get through whole is answered item by item, or refused.
//!
//! The rule is to answer in the shape that the cluster did, since the client then does what it
//! would have done writing direct. The exception is a shape on which this client loses data: a
//! loss is worse than a duplicate.

use crate::bulk::{Action, Effect, Failure, Identity, Op, Summary};
use crate::client::ItemErrors;
use crate::engine::progress::{FailedAs, Progress};
use crate::request::{Payload, Response};

/// `untried` is the failure for actions that were never tried. It is given if the hold has run out.
pub fn choose_shape(payload: &Payload, progress: &Progress, untried: Option<&Failure>) -> Response {
    if !is_refused_whole(payload, progress, untried.is_some()) {
        let summary =
            Summary { errors: progress.summary.errors || untried.is_some(), ..progress.summary };
        let items = progress.items(payload, untried.unwrap_or(&Failure::unknown(None))).into();
        return Response::Items { summary, items, headers: progress.headers.clone() };
    }
    let cause = progress.setbacks.values().next().or(untried);
    if payload.is_passthrough() && progress.may_have_written() && !is_resent(payload) {
        return Response::Unknown(Failure::unknown(cause));
    }
    Response::Refused(match cause {
        Some(cause) if !progress.may_have_written() => cause.clone(),
        cause => Failure::incomplete(cause),
    })
}

fn is_refused_whole(payload: &Payload, progress: &Progress, is_out_of_time: bool) -> bool {
    // A request that was not read has no items to be answered with.
    if payload.is_passthrough() {
        return true;
    }
    let any = |shape| progress.states.iter().any(|it| it.failed_as == Some(shape));
    let failed_as_items = any(FailedAs::Item);
    // A single-document call has no items. The error for one in doubt, or for one whose hold has
    // run out, is in the proxy's words and needs a status that its client retries.
    let is_single = payload.original().is_some();
    let failed_whole = any(FailedAs::Request)
        || (is_single && (is_out_of_time || (failed_as_items && progress.may_have_written())));
    if !(failed_as_items || failed_whole || is_out_of_time) {
        return false;
    }
    let profile = &payload.client.profile;
    let is_unwritten = !progress.may_have_written();
    let is_untried = !failed_as_items && !failed_whole;
    if is_unwritten && (failed_whole || (is_untried && !profile.splits_batches)) {
        return true;
    }
    let is_in_doubt = progress.states.iter().any(|it| it.failed_as.is_some() && it.maybe_written);
    let may_be_stored = || {
        let actions = payload.actions.list.iter().enumerate();
        actions.filter(|(position, _)| progress.states[*position].may_be_stored())
    };
    let ran_script = || may_be_stored().any(|(_, action)| may_be_script(action));
    let has_same_effect = |(position, action): (usize, &Action)| match action.identity {
        Identity::Named(_) => action.effect.is_repeatable(),
        Identity::Unnamed { .. } => {
            payload.has_id(position) && !progress.states[position].without_id
        }
    };
    match profile.item_errors.of(&payload.actions) {
        ItemErrors::Retries | ItemErrors::DropsForCreate => false,
        // An action that is known not to be written gets an item 429 for such a client.
        ItemErrors::Retries429 => is_in_doubt && !ran_script(),
        ItemErrors::Reports => {
            (is_in_doubt && failed_whole && !ran_script())
                || ((is_out_of_time || failed_whole) && may_be_stored().all(has_same_effect))
        }
        // Items that the cluster failed would be lost direct too, with no script run twice.
        ItemErrors::Drops => failed_whole || is_untried || !ran_script(),
    }
}

/// Whether a request can be left partly written at no cost. Some clients are then refused whole and
/// send all of it again, which doubles the documents that have no ids.
pub fn is_safe_in_parts(payload: &Payload) -> bool {
    let has_id = |(position, action): (usize, &Action)| {
        matches!(action.identity, Identity::Named(_)) || payload.has_id(position)
    };
    let item_errors = payload.client.profile.item_errors.of(&payload.actions);
    matches!(item_errors, ItemErrors::Retries | ItemErrors::DropsForCreate)
        || payload.actions.list.iter().enumerate().all(has_id)
}

/// Whether the client of a single-document call in doubt would, direct, have sent it again.
fn is_resent(payload: &Payload) -> bool {
    payload.client.profile.item_errors != ItemErrors::Retries
        && !payload.actions.list.iter().any(|action| action.op == Op::Update)
}

fn may_be_script(action: &Action) -> bool {
    action.op == Op::Update && action.effect == Effect::Depends
}
