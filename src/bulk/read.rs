//! Finds the actions in a request's body.

use foldhash::HashMap;

use super::action::{Action, Actions, Effect, Identity, Op, Target};
use super::metadata::{ActionLine, LineId, read_action_line, read_update_body};

/// Why a body has to be passed through unbatched. The cluster may still accept it.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub enum Unreadable {
    #[error("it has no actions")]
    Empty,
    #[error("it is 4 GiB or longer")]
    TooLong,
    #[error("it does not end with a newline")]
    NoFinalNewline,
    #[error("an action line is invalid or in an unusual form")]
    ActionLine,
    #[error("an action names no index")]
    NoIndex,
    #[error("its last action has no source line")]
    NoSource,
    #[error("an update's body is invalid or in an unusual form")]
    UpdateBody,
}

/// An upper bound on the actions in `body`, known before anything is allocated for them.
pub fn count_lines(body: &[u8]) -> usize {
    memchr::memchr_iter(b'\n', body).count()
}

/// The target of the first action, from the start of a body that is still arriving.
pub fn first_target(start: &[u8], default_index: Option<&str>) -> Option<Target> {
    let line = read_action_line(start.trim_ascii_start().split(|byte| *byte == b'\n').next()?)?;
    Some(Target {
        name: line.index.as_deref().or(default_index)?.into(),
        pipeline: line.pipeline.map(Into::into),
    })
}

/// `default_index` is the one in the URL, if any.
pub fn read_actions(body: &[u8], default_index: Option<&str>) -> Result<Actions, Unreadable> {
    u32::try_from(body.len()).map_err(|_| Unreadable::TooLong)?;
    if body.last().is_some_and(|byte| *byte != b'\n') {
        return Err(Unreadable::NoFinalNewline);
    }
    let mut reader = Reader { default_index, ..Reader::default() };
    let mut newlines = memchr::memchr_iter(b'\n', body);
    let mut previous: Option<(&[u8], Action)> = None;
    let mut start = 0;
    while let Some(line_end) = newlines.next() {
        let line = &body[start..line_end];
        let mut action = match previous {
            // Shippers without ids repeat one action line for a whole request.
            Some((same, action)) if same == line => action,
            _ if line.iter().all(|byte| b" \t\r".contains(byte)) => {
                start = line_end + 1;
                continue;
            }
            _ => reader.read_line(line)?,
        };
        previous = Some((line, action));
        let end = match action.op {
            Op::Delete => line_end,
            _ => newlines.next().ok_or(Unreadable::NoSource)?,
        };
        if action.op == Op::Update {
            let is_versioned = action.effect == Effect::Versioned;
            let update = read_update_body(&body[line_end + 1..end], is_versioned)
                .ok_or(Unreadable::UpdateBody)?;
            action.effect = update.effect;
            reader.actions.returns_source |= update.returns_source;
        }
        (action.start, action.end) = (start as u32, end as u32 + 1);
        reader.actions.list.push(action);
        start = end + 1;
    }
    if reader.actions.list.is_empty() {
        return Err(Unreadable::Empty);
    }
    Ok(reader.actions)
}

#[derive(Default)]
struct Reader<'a> {
    default_index: Option<&'a str>,
    actions: Actions,
    /// Every target but the first, so that the usual request allocates no table.
    later_targets: HashMap<Target, u32>,
}

impl Reader<'_> {
    fn read_line(&mut self, line: &[u8]) -> Result<Action, Unreadable> {
        let line = read_action_line(line).ok_or(Unreadable::ActionLine)?;
        let target = self.find_target(&line)?;
        let identity = match line.id {
            LineId::Given(id) => {
                self.actions.has_named = true;
                Identity::named(&id)
            }
            LineId::Absent { at, gap } => {
                self.actions.has_unnamed = true;
                Identity::Unnamed { at: at as u32, gap }
            }
        };
        self.actions.returns_source |= line.returns_source;
        self.actions.may_fail_parsing |= line.has_dialect_key || line.op == Op::Update;
        let effect = match line.op {
            _ if line.is_versioned => Effect::Versioned,
            Op::Index | Op::Delete => Effect::Replaces,
            Op::Create | Op::Update => Effect::Depends,
        };
        Ok(Action { start: 0, end: 0, target, op: line.op, effect, identity })
    }

    fn find_target(&mut self, line: &ActionLine) -> Result<u32, Unreadable> {
        let name = line.index.as_deref().or(self.default_index).ok_or(Unreadable::NoIndex)?;
        let pipeline = line.pipeline.as_deref();
        let targets = &mut self.actions.targets;
        let is_first =
            |first: &Target| *first.name == *name && first.pipeline.as_deref() == pipeline;
        if targets.first().is_some_and(is_first) {
            return Ok(0);
        }
        let target = Target { name: name.into(), pipeline: pipeline.map(Into::into) };
        if targets.is_empty() {
            targets.push(target);
            return Ok(0);
        }
        Ok(*self.later_targets.entry(target).or_insert_with_key(|target| {
            targets.push(target.clone());
            targets.len() as u32 - 1
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(body: &str) -> Result<Actions, Unreadable> {
        read_actions(body.as_bytes(), Some("logs"))
    }

    #[test]
    fn blank_lines_are_skipped_only_where_an_action_is_due() {
        let body = "\r\n{\"index\":{}}\n\n \n\u{feff}{\"delete\":{\"_id\":1}}\r\n\n";
        let spans: Vec<_> = read(body).unwrap().list.iter().map(|a| &body[a.span()]).collect();
        assert_eq!(spans, ["{\"index\":{}}\n\n", "\u{feff}{\"delete\":{\"_id\":1}}\r\n"]);
    }

    #[test]
    fn spellings_of_one_id_are_one_identity() {
        let body = "{\"delete\":{\"_id\":12}}\n{\"delete\":{\"\\u005fid\":\"1\\u0032\"}}\n";
        let list = read(body).unwrap().list;
        assert_eq!(list[0].identity, list[1].identity);
    }

    #[test]
    fn effects_tell_what_may_be_repeated() {
        for (body, effect) in [
            ("{\"index\":{\"_id\":\"a\"}}\n{}\n", Effect::Replaces),
            ("{\"index\":{\"_id\":\"a\",\"op_type\":\"create\"}}\n{}\n", Effect::Depends),
            ("{\"update\":{\"_id\":\"a\"}}\n{\"doc\":{},\"doc_as_upsert\":true}\n", Effect::Merges),
            ("{\"update\":{\"_id\":\"a\"}}\n{\"doc\":{},\"upsert\":{}}\n", Effect::Depends),
            ("{\"update\":{\"_id\":\"a\"}}\n{\"script\":\"x\"}\n", Effect::Depends),
            (
                "{\"delete\":{\"_id\":\"a\",\"version\":\"7\",\"version_type\":\"external\"}}\n",
                Effect::Versioned,
            ),
        ] {
            assert_eq!(read(body).unwrap().list[0].effect, effect, "{body}");
        }
    }

    #[test]
    fn what_could_fail_a_whole_batch_is_unreadable() {
        let long_id = format!("{{\"index\":{{\"_id\":\"{}\"}}}}\n{{}}\n", "é".repeat(257));
        for body in [
            "",
            "\n",
            "{\"index\":{}}\n{}",
            "{\"index\":{}}\n{}\n{\"index\":{}}\n",
            "{\"index\":null}\n{}\n",
            "{\"index\":{}} x\n{}\n",
            "{\"index\":{\"_routing\":\"r\"}}\n{}\n",
            "{\"index\":{\"_id\":null,\"_id\":null}}\n{}\n",
            "{\"index\":{\"_id\":[1]}}\n{}\n",
            "{\"index\":{\"pipeline\":\"\"}}\n{}\n",
            "{\"index\":{\"_id\":\"a\",\"version\":3}}\n{}\n",
            "{\"index\":{\"_id\":\"a\",\"if_seq_no\":3}}\n{}\n",
            "{\"index\":{\"if_seq_no\":3,\"if_primary_term\":1}}\n{}\n",
            "{\"delete\":{}}\n",
            "{\"update\":{\"_id\":\"a\"}}\n{}\n",
            "{\"update\":{\"_id\":\"a\"}}\n{\"doc\":{},\"script\":\"x\"}\n",
            "{\"update\":{\"_id\":\"a\"}}\n{\"doc\":{\n",
            &long_id,
        ] {
            assert!(read(body).is_err(), "{body}");
        }
        assert_eq!(read_actions(b"{\"index\":{}}\n{}\n", None).unwrap_err(), Unreadable::NoIndex);
    }
}
