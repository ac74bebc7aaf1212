//! The actions of a batch that an earlier attempt may have stored in an index that has rolled over
//! since. The same id would then make a second copy in the new index.

use std::sync::Arc;

use crate::bulk::{Id, Target};
use crate::engine::batch::Batch;
use crate::request::Payload;
use crate::targets::WriteIndices;

pub struct Doubt {
    /// A position in the batch's requests.
    pub part: usize,
    pub payload: Arc<Payload>,
    /// A position in its request.
    pub position: usize,
    pub id: Id,
    /// Where the earlier attempts would have landed.
    pub indices: WriteIndices,
    /// The request has the credentials with which the id was first sent.
    pub has_same_credentials: bool,
    /// Set if the cluster has confirmed one of them, after its client had left.
    pub stored_in: Option<Arc<str>>,
}

impl Doubt {
    pub fn target(&self) -> &Target {
        self.payload.target_of(&self.payload.actions.list[self.position])
    }
}

pub fn find(batch: &Batch) -> Vec<Doubt> {
    let mut doubts = Vec::new();
    for (part, (entry, progress)) in batch.entries.iter().zip(&batch.progress).enumerate() {
        let payload = &entry.payload;
        if !entry.is_repeat && progress.is_none() && payload.ids.borrowed.is_empty() {
            continue;
        }
        for position in entry.action_refs().filter(|it| it.with_id).map(|it| it.position) {
            let may_be_stored = entry.is_repeat
                || progress.as_ref().is_some_and(|it| it.states[position].maybe_written)
                || payload.borrowed_id(position).is_some();
            if may_be_stored
                && let indices = payload.write_indices(position)
                && indices.may_roll_over()
                && let Some(id) = payload.id(position)
            {
                let has_same_credentials = (payload.borrowed_id(position))
                    .is_none_or(|it| it.first_send.credentials == Some(payload.route.credentials));
                let payload = payload.clone();
                doubts.push(Doubt {
                    part,
                    payload,
                    position,
                    id,
                    indices,
                    has_same_credentials,
                    stored_in: None,
                });
            }
        }
    }
    doubts
}
