//! Gives the indices of one series one name.

use std::borrow::Cow;

const MAX_NAME_BYTES: usize = 100;
const SEPARATORS: [char; 3] = ['.', '-', '_'];

/// Puts `*` for a date, from its year on, and for the number of a rollover.
pub(super) fn fold(name: &str) -> Cow<'_, str> {
    let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
    let digits = |text: &str| text.bytes().take_while(u8::is_ascii_digit).count();
    let mut at = 0;
    while let Some(found) = name.as_bytes()[at..].iter().position(u8::is_ascii_digit) {
        let start = at + found;
        at = start + digits(&name[start..]);
        let number = &name[start..at];
        let is_date = matches!(number.len(), 4 | 6 | 8 | 10 | 12 | 14) && number.starts_with("20");
        let is_rollover = number.len() == 6 && number.starts_with('0') && at == name.len();
        if is_date || is_rollover {
            while let Some(rest) = name[at..].strip_prefix(SEPARATORS).filter(|it| digits(it) > 0) {
                at += 1 + digits(rest);
            }
            return format!("{}*{}", &name[..start], fold(&name[at..])).into();
        }
    }
    name.into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn dates_and_rollover_numbers_fold_and_other_numbers_stay() {
        for (name, folded) in [
            ("logstash-2027.01.05", "logstash-*"),
            ("filebeat-8.12.0-2027.01.05-000003", "filebeat-8.12.0-*"),
            ("tenant-42_20270105", "tenant-42_*"),
            ("журнал-2027-01-errors-000012", "журнал-*-errors-*"),
            ("pages-000001", "pages-*"),
            ("shop-1234-v2", "shop-1234-v2"),
            ("user-20456", "user-20456"),
        ] {
            assert_eq!(super::fold(name), folded);
        }
    }
}
