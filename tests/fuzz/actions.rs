//! The bodies of bulk requests, and the batches written from them.

use bulkweir::bulk::{
    Actions, BatchWriter, Document, Id, Identity, count_lines, first_target, read_actions,
};
use bytes::Bytes;

use crate::mutate::{self, Input};
use crate::seeds::{Findings, explore, one_in};

const ACTIONS: [&str; 10] = [
    "{\"index\":{}}\n{\"a\":1}\n",
    "{\"index\":{\"_id\":null,\"_index\":\"a\",\"routing\":null}}\n{}\n",
    "\u{feff} { \"create\" : { \"_index\":\"b\",\"pipeline\":\"p\" } }\r\n{}\r\n\n",
    "{\"index\":{\"_id\":\"\\u00e9\",\"op_type\":\"create\",\"require_alias\":true}}\n{}\n",
    "{\"index\":{\"_id\":1,\"version\":\"7\",\"version_type\":\"external\"}}\n{}\n",
    "{\"create\":{\"_type\":\"_doc\",\"dynamic_templates\":{\"a\":\"b\"}}}\n{}\n",
    "{\"delete\":{\"_index\":\"a\",\"_id\":\"1\",\"routing\":\"r\"}}\n",
    "{\"delete\":{\"_id\":\"1\",\"if_seq_no\":3,\"if_primary_term\":1}}\n",
    "{\"update\":{\"_id\":\"1\",\"retry_on_conflict\":3}}\n{\"doc\":{\"a\":1},\"_source\":true}\n",
    "{\"update\":{\"_id\":\"1\"}}\n{\"script\":{\"source\":\"x\"},\"upsert\":{}}\n",
];
const ID: &Id = b"AAAAAAAAAAAAAAAAAAAA";

#[test]
fn a_body_that_is_accepted_makes_a_batch_of_the_same_actions() {
    explore(20_000, |rng, findings| {
        let parts: Vec<_> = (0..rng.usize(1..4)).map(|_| mutate::json(rng, &ACTIONS)).collect();
        let body = Input(parts.iter().flat_map(|part| part.iter().copied()).collect());
        let default_index = (!one_in(rng, 8)).then_some("logs");
        first_target(&body[..rng.usize(..=body.len())], default_index);
        Document::of(&body);
        let actions = read_actions(&body, default_index);
        findings.reach("a body is refused", actions.is_err());
        findings.reach("a body is accepted", actions.is_ok());
        let Ok(actions) = actions else { return };
        findings.reach("a body has several targets", actions.targets.len() > 1);
        findings.require(
            "the first target and the bound on actions hold",
            first_target(&body, default_index).as_ref() == actions.targets.first()
                && actions.list.len() <= count_lines(&body),
            || body.to_string(),
        );
        check_batch(findings, &body, &actions, default_index);
    });
}

fn check_batch(findings: &mut Findings, body: &Input, actions: &Actions, index: Option<&str>) {
    let shared = Bytes::copy_from_slice(body);
    let length = actions.list.iter().map(|it| it.span().len() + it.id_overhead()).sum();
    let mut writer = BatchWriter::new(length);
    actions.list.iter().for_each(|action| writer.push(&shared, action, Some(ID)));
    writer.close_piece();
    let batch = std::iter::from_fn(|| writer.pop_piece()).collect::<Vec<_>>().concat();
    let again = read_actions(&batch, index).unwrap_or_default();
    findings.require(
        "the batch has the announced length and as many actions",
        (batch.len(), again.list.len()) == (length, actions.list.len()),
        || body.to_string(),
    );
    for (sent, written) in actions.list.iter().zip(&again.list) {
        let own = Document::of(&body[sent.span()]);
        let document = Document::of(&batch[written.span()]);
        findings.reach("an id is added", own.is_none());
        let has_its_id = match sent.identity {
            Identity::Named(_) => own.is_some() && own == document,
            Identity::Unnamed { .. } => document.is_some_and(|it| it.id.as_bytes() == ID),
        };
        let is_alike = (sent.op, sent.effect, &actions.targets[sent.target()])
            == (written.op, written.effect, &again.targets[written.target()]);
        findings.require("only a missing id changes", has_its_id && is_alike, || body.to_string());
    }
}
