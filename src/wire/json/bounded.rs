//! Lists that cannot take much more memory than their text.

use std::{fmt, ops::Deref};

use serde::{
    Deserialize, Deserializer,
    de::{Error, SeqAccess, Visitor},
};

/// Choices, blocks or calls in one list of a reply. Each is a large struct here, however small its text.
const MAX_ITEMS: usize = 16_384;

/// A list of at most [`MAX_ITEMS`].
pub(crate) struct Bounded<T>(Vec<T>);

impl<T> Deref for Bounded<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> Default for Bounded<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Bounded<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Bounded<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a list of at most {MAX_ITEMS} items")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element()? {
            if self.len() == MAX_ITEMS {
                return Err(Error::invalid_length(MAX_ITEMS + 1, &self));
            }
            // Most lists have one item.
            if self.is_empty() {
                self.0.reserve_exact(1);
            }
            self.0.push(item);
        }
        Ok(self)
    }
}

/// The items of a list that may be absent.
pub(crate) fn items<T>(list: &Option<Bounded<T>>) -> &[T] {
    list.as_deref().unwrap_or_default()
}
