use http::request::Parts;

use super::{
    Key, KeyExtractor, NoKey, Shape,
    value::{FALLBACK, FIRST, SEPARATOR},
};

/// Made by [`KeyExtractor::or`].
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Or<A, B>(pub(super) A, pub(super) B);

impl<A: KeyExtractor, B: KeyExtractor> KeyExtractor for Or<A, B> {
    #[inline]
    fn extract(&self, head: &Parts, key: &mut Key) -> Result<(), NoKey> {
        let start = key.bytes().len();
        match self.0.extract(head, key) {
            // The first choice goes unmarked, so that the direct limiter can name it by its plain
            // value, unless a nested `or` made it look like our own fallback.
            Ok(()) if matches!(key.bytes().get(start), Some(&(FIRST | FALLBACK))) => {
                let marked = key.clone();
                key.truncate(start);
                key.append(&[FIRST]);
                key.append(&marked.bytes()[start..]);
                Ok(())
            }
            Err(NoKey::Missing) => {
                key.truncate(start);
                key.append(&[FALLBACK]);
                self.1.extract(head, key)
            }
            other => other,
        }
    }

    fn shape(&self) -> Shape {
        Shape::Or(Box::new([self.0.shape(), self.1.shape()]))
    }

    fn fallback_depth(&self) -> usize {
        1 + self.1.fallback_depth()
    }
}

impl Key {
    /// Replaces the contents with the prefix of a fallback to the last alternative of `extractor`.
    /// For `a.or(b)` that is the prefix of `c` in `a.or(b.or(c))`, which neither `a` nor `b`
    /// writes.
    pub(crate) fn reset_to_fallback(&mut self, extractor: &dyn KeyExtractor) {
        self.truncate(0);
        for _ in 0..=extractor.fallback_depth() {
            self.append(&[FALLBACK]);
        }
    }
}

/// Made by [`KeyExtractor::and`].
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct And<A, B>(pub(super) A, pub(super) B);

impl<A: KeyExtractor, B: KeyExtractor> KeyExtractor for And<A, B> {
    #[inline]
    fn extract(&self, head: &Parts, key: &mut Key) -> Result<(), NoKey> {
        self.0.extract(head, key)?;
        key.append(&[SEPARATOR]);
        self.1.extract(head, key)
    }

    fn shape(&self) -> Shape {
        Shape::And(Box::new([self.0.shape(), self.1.shape()]))
    }
}
