//! Reads the start of a search's reply. Pure.

use crate::bulk::{Filter, members};

/// What a `filter_path` must let through for a partial result to show.
pub(super) const NEEDED_PATHS: &str = "timed_out,_shards.total,_shards.successful,_shards.failed";
const NEEDED: &[u8] = br#"{"timed_out":false,"_shards":{"total":1,"successful":1,"failed":0}}"#;

#[derive(Debug, Default, Eq, PartialEq)]
pub struct Head {
    pub timed_out: bool,
    pub lacks_shards: bool,
    /// Where `_shards` ends, or the text does inside it. Without it nothing is known.
    pub shards_end: Option<usize>,
    /// Valid only if the whole reply was read.
    found: Found,
}

#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
enum Found {
    #[default]
    Nothing,
    /// Documents match, but the list of hits is empty.
    OnlyTotal,
    Something,
}

impl Head {
    /// `json` may break off anywhere.
    pub fn read(json: &[u8]) -> Self {
        let mut head = Self::default();
        for (key, value, end) in members(json) {
            match key {
                b"timed_out" => head.timed_out = value == b"true",
                b"_shards" | b"_clusters" => {
                    let (mut total, mut successful, mut failed) = (None, None, None);
                    for (key, value, _) in members(value) {
                        match key {
                            b"total" => total = number(value),
                            b"successful" => successful = number(value),
                            b"failed" => failed = number(value),
                            _ => {}
                        }
                    }
                    head.lacks_shards |=
                        failed > Some(0) || (successful.is_some() && successful < total);
                    if key == b"_shards" && failed.is_some() {
                        head.shards_end = Some(end);
                    }
                }
                b"hits" => head.found = head.found.max(found_in(value)),
                b"count" if value == b"0" => {}
                b"terminated_early" if value == b"false" => {}
                b"took" | b"num_reduce_phases" | b"_scroll_id" | b"pit_id" => {}
                _ => head.found = Found::Something,
            }
        }
        head
    }

    pub fn is_partial(&self) -> bool {
        self.timed_out || self.lacks_shards
    }

    /// Whether the search is complete and found nothing. No hits with a total above 0 is a count,
    /// as with `size=0`, unless the client is paging and has passed the last page.
    pub fn is_empty(&self, is_paging: bool) -> bool {
        self.shards_end.is_some()
            && !self.is_partial()
            && self.found <= if is_paging { Found::OnlyTotal } else { Found::Nothing }
    }
}

fn member<'a>(object: &'a [u8], name: &str) -> Option<&'a [u8]> {
    members(object).find(|(key, ..)| *key == name.as_bytes()).map(|(_, value, _)| value)
}

fn number(value: &[u8]) -> Option<u64> {
    str::from_utf8(value).ok()?.parse().ok()
}

fn found_in(hits: &[u8]) -> Found {
    let has_total =
        member(hits, "total").is_some_and(|it| it != b"0" && member(it, "value") != Some(b"0"));
    let is_listed = member(hits, "hits").map(|list| list.contains(&b'{'));
    match (is_listed, has_total) {
        (Some(true), _) | (None, true) => Found::Something,
        (Some(false), true) => Found::OnlyTotal,
        (_, false) => Found::Nothing,
    }
}

pub(super) fn shows_partial_results(filter: &Filter) -> bool {
    filter.apply_to_object(NEEDED) == NEEDED
}

/// What the client's `filter` leaves of `json` up to `end`, and how many bytes that replaces.
pub fn refilter(json: &[u8], end: usize, filter: &Filter) -> (Vec<u8>, usize) {
    let mut start = filter.apply_to_object(&[&json[..end], b"}"].concat());
    start.pop();
    let has_stray_comma = start == b"{" && json.get(end) == Some(&b',');
    (start, end + usize::from(has_stray_comma))
}

#[cfg(test)]
mod tests {
    use super::*;

    const WHOLE: &str =
        r#""took":1,"timed_out":false,"_shards":{"total":2,"successful":2,"skipped":1,"failed":0}"#;
    const NO_HITS: &str =
        r#""hits":{"total":{"value":0,"relation":"eq"},"max_score":null,"hits":[]}"#;

    fn head(members: &[&str]) -> Head {
        Head::read(format!("{{{}}}", members.join(",")).as_bytes())
    }

    #[test]
    fn partial_results_show_in_a_head_that_breaks_off() {
        for (json, is_partial) in [
            (r#"{"timed_out":true,"_shards":{"total":1,"successful":1,"failed":0},"hi"#, true),
            (
                "{\n  \"_shards\" : {\n \"total\" : 2,\n \"successful\" : 1,\n \"failed\" : 0\n }",
                true,
            ),
            (r#"{"_shards":{"total":2,"successful":1,"failed":1,"failures":[{"reason":"a\"#, true),
            (&format!(r#"{{{WHOLE},"_clusters":{{"total":2,"successful":1}}"#), true),
            (&format!(r#"{{{WHOLE},"hits":{{"hits":[{{"_source":{{"timed_out":true"#), false),
        ] {
            let head = Head::read(json.as_bytes());
            assert_eq!(
                (head.is_partial(), head.shards_end.is_some()),
                (is_partial, true),
                "{json}"
            );
            // Any shorter start must be safe to read too.
            (0..json.len()).for_each(|cut| _ = Head::read(&json.as_bytes()[..cut]));
        }
    }

    #[test]
    fn only_a_complete_answer_that_holds_nothing_is_empty() {
        let last_page = r#""hits":{"total":7,"hits":[ ]}"#;
        for members in [[WHOLE, NO_HITS], [r#""count":0"#, WHOLE]] {
            assert!(head(&members).is_empty(false));
        }
        assert!(
            head(&[WHOLE, last_page]).is_empty(true) && !head(&[WHOLE, last_page]).is_empty(false)
        );
        for members in [
            &[NO_HITS][..],
            &[&WHOLE.replace("false", "true"), NO_HITS],
            &[WHOLE, NO_HITS, r#""aggregations":{}"#],
            &[WHOLE, r#""hits":{"hits":[{"_id":"1"}]}"#],
            &[WHOLE, r#""hits":{"total":{"value":3}}"#],
            &[r#""count":1"#, WHOLE],
            &[WHOLE, r#""terminated_early":true,"hits":{"hits":[]}"#],
        ] {
            assert!(!head(members).is_empty(true), "{members:?}");
        }
    }

    #[test]
    fn what_the_proxy_added_to_a_filter_is_taken_out_again() {
        for (filter, rest, expected) in [
            ("hits", r#","hits":1}"#, r#"{"hits":1}"#),
            ("hits", "}", "{}"),
            (
                "took,_shards.total,hits",
                r#","hits":1}"#,
                r#"{"took":1,"_shards":{"total":2},"hits":1}"#,
            ),
        ] {
            let (json, filter) =
                (format!("{{{WHOLE}{rest}"), Filter::parse(filter).unwrap().unwrap());
            let end = Head::read(json.as_bytes()).shards_end.unwrap();
            let (start, replaced) = refilter(json.as_bytes(), end, &filter);
            assert_eq!(String::from_utf8(start).unwrap() + &json[replaced..], expected);
        }
    }
}
