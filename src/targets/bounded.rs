//! JSON objects and arrays that are read one member at a time, up to a limit on what is kept.
//!
//! The cluster decides how many indices, templates and pipelines a reply lists.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

/// For one object or array. That is some 30,000 indices or templates.
const MAX_BYTES: usize = 8 << 20;

pub trait HeapSize {
    /// Roughly, and apart from the value's own size.
    fn heap_bytes(&self) -> usize {
        0
    }
}

impl HeapSize for serde::de::IgnoredAny {}

impl HeapSize for String {
    fn heap_bytes(&self) -> usize {
        self.len()
    }
}

impl<T: HeapSize> HeapSize for Vec<T> {
    fn heap_bytes(&self) -> usize {
        self.iter().map(|item| size_of::<T>() + item.heap_bytes()).sum()
    }
}

impl<T: HeapSize> HeapSize for (String, T) {
    fn heap_bytes(&self) -> usize {
        self.0.len() + self.1.heap_bytes()
    }
}

/// The members of an object, sorted by name.
#[derive(Debug, PartialEq)]
pub struct Members<T>(pub Vec<(String, T)>);

/// The items of an array.
#[derive(Debug, PartialEq)]
pub struct Items<T>(pub Vec<T>);

impl<T> Members<T> {
    pub fn get(&self, name: &str) -> Option<&T> {
        let at = self.0.binary_search_by(|(it, _)| it.as_str().cmp(name)).ok()?;
        Some(&self.0[at].1)
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|(_, value)| value)
    }
}

impl<T> FromIterator<(String, T)> for Members<T> {
    fn from_iter<I: IntoIterator<Item = (String, T)>>(members: I) -> Self {
        let mut members = Vec::from_iter(members);
        members.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        Self(members)
    }
}

impl<T> Default for Members<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Default for Items<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

fn collect<T: HeapSize, E: Error>(
    mut next: impl FnMut() -> Result<Option<T>, E>,
) -> Result<Vec<T>, E> {
    let (mut all, mut bytes) = (Vec::new(), 0);
    while let Some(item) = next()? {
        bytes += size_of::<T>() + item.heap_bytes();
        if bytes > MAX_BYTES {
            return Err(E::custom("too much to keep"));
        }
        all.push(item);
    }
    Ok(all)
}

struct Reader<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de> + HeapSize> Visitor<'de> for Reader<Members<T>> {
    type Value = Members<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Members<T>, A::Error> {
        Ok(collect(|| map.next_entry::<String, T>())?.into_iter().collect())
    }
}

impl<'de, T: Deserialize<'de> + HeapSize> Visitor<'de> for Reader<Items<T>> {
    type Value = Items<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Items<T>, A::Error> {
        collect(|| seq.next_element()).map(Items)
    }
}

impl<'de, T: Deserialize<'de> + HeapSize> Deserialize<'de> for Members<T> {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        source.deserialize_map(Reader::<Self>(PhantomData))
    }
}

impl<'de, T: Deserialize<'de> + HeapSize> Deserialize<'de> for Items<T> {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        source.deserialize_seq(Reader::<Self>(PhantomData))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_are_found_by_name_until_there_is_too_much_to_keep() {
        let read = |count: usize| {
            let text = "x".repeat(1 << 20);
            let members: Vec<_> = (0..count).rev().map(|n| format!("\"{n}\":\"{text}\"")).collect();
            serde_json::from_str::<Members<String>>(&format!("{{{}}}", members.join(",")))
        };
        let members = read(7).unwrap();
        assert!(members.get("0").is_some() && members.get("6").is_some());
        assert!(members.get("7").is_none());
        assert!(read(9).is_err());
    }
}
