//! The fields of a bulk reply beside its items.

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Summary {
    pub took: i64,
    pub ingest_took: Option<i64>,
    pub errors: bool,
}

impl Summary {
    pub const TAIL: &[u8] = b"]}";

    /// Writes a reply up to its first item. Fluent Bit looks for `"errors":false,"items":[`
    /// byte for byte, so every client gets this order.
    pub fn write_head(&self, out: &mut Vec<u8>) {
        self.write_fields(out);
        out.extend_from_slice(b",\"items\":[");
    }

    pub(super) fn write_fields(&self, out: &mut Vec<u8>) {
        let mut digits = itoa::Buffer::new();
        out.extend_from_slice(b"{\"took\":");
        out.extend_from_slice(digits.format(self.took).as_bytes());
        if let Some(ingest_took) = self.ingest_took {
            out.extend_from_slice(b",\"ingest_took\":");
            out.extend_from_slice(digits.format(ingest_took).as_bytes());
        }
        out.extend_from_slice(if self.errors { b",\"errors\":true" } else { b",\"errors\":false" });
    }

    /// A whole reply around `items`, which are joined by commas already.
    pub(super) fn around(&self, items: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(items.len() + 96);
        self.write_head(&mut out);
        out.extend_from_slice(items);
        out.extend_from_slice(Self::TAIL);
        out
    }
}
