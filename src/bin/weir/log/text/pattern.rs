//! Matches a line against a format, from left to right.

use http::HeaderName;
use memchr::{memchr, memchr2, memrchr};

use super::shape::Shape;
use crate::log::fields::{Field, Fields, header};

/// How many separators a loose value may hold. It bounds the work that one line can cause.
const MAX_SEPARATORS: usize = 64;

#[derive(Clone)]
pub struct Pattern {
    /// The format, without its final ` ...`.
    pub(super) text: String,
    /// The text before the first variable.
    pub(super) opening: String,
    pub(super) variables: Vec<Variable>,
    /// Whether further fields may follow.
    pub(super) is_open: bool,
}

#[derive(Clone)]
pub(super) struct Variable {
    pub(super) role: Role,
    pub(super) shape: Shape,
    pub(super) end: End,
    /// The text between it and the next variable.
    pub(super) separator: String,
    /// Whether its value may hold the separator. It then ends where the next variable fits.
    pub(super) is_loose: bool,
}

#[derive(Clone, PartialEq)]
pub(super) enum Role {
    Field(Field, u8),
    Header(String),
    Ignored,
}

/// Where a value ends.
#[derive(Clone, Copy)]
pub(super) enum End {
    Separator,
    /// At a separator that starts with a quote, unless a backslash escapes it.
    Quote,
    /// At the word's last colon: HAProxy and ALB put no brackets around an IPv6 address.
    Port,
    /// At the slash that starts the next variable, as in `$host$request_uri`.
    Path,
    Word,
    Line,
}

impl Pattern {
    /// The line's fields, and what follows the last of them.
    pub fn read<'a>(&self, line: &'a str, wanted: &[HeaderName]) -> Option<(Fields<'a>, &'a str)> {
        let mut rest = after(line, &self.opening)?;
        let mut fields = Fields::default();
        for (at, variable) in self.variables.iter().enumerate() {
            let value = variable.value(rest, self.variables.get(at + 1))?;
            rest = &rest[value.len() + variable.separator.len()..];
            match &variable.role {
                Role::Field(field, rank) => fields.set(*field, *rank, value.into()),
                Role::Header(name) => fields.headers.extend(header(wanted, name, value)),
                Role::Ignored => {}
            }
        }
        (rest.is_empty() || self.is_open).then_some((fields, rest))
    }

    /// Whether it is `shorter` with more variables at the end.
    pub fn extends(&self, shorter: &Self) -> bool {
        self.variables.len() > shorter.variables.len() && self.text.starts_with(&shorter.text)
    }

    /// Whether its further variables fit `rest`, which `shorter` left over. It must extend that.
    pub fn fits_rest(&self, shorter: &Self, rest: &str) -> bool {
        let last = shorter.variables.len() - 1;
        let joint = after(&self.variables[last].separator, &shorter.variables[last].separator);
        let Some(mut rest) = joint.and_then(|joint| after(rest, joint)) else { return false };
        for variable in &self.variables[last + 1..] {
            let Some(value) = variable.value(rest, None) else { return false };
            rest = &rest[value.len() + variable.separator.len()..];
        }
        true
    }

    pub fn has(&self, field: Field) -> bool {
        self.variables.iter().any(|it| matches!(it.role, Role::Field(own, _) if own == field))
    }
}

impl Variable {
    /// The value that `text` starts with.
    fn value<'a>(&self, text: &'a str, next: Option<&Self>) -> Option<&'a str> {
        let mut end = self.find_end(text.as_bytes(), self.shape.least_length(text.as_bytes()))?;
        if let Some(next) = next.filter(|_| self.is_loose) {
            let mut passed = 0;
            while next.value(&text[end + self.separator.len()..], None).is_none() {
                passed += 1;
                end =
                    self.find_end(text.as_bytes(), end + 1).filter(|_| passed < MAX_SEPARATORS)?;
            }
        }
        Some(&text[..end]).filter(|value| self.shape.fits(value))
    }

    /// The first place, at `from` or later, where the value could end.
    fn find_end(&self, text: &[u8], mut from: usize) -> Option<usize> {
        let separator = self.separator.as_bytes();
        let word_end = |from: usize| memchr(b' ', &text[from..]).map_or(text.len(), |at| from + at);
        loop {
            let rest = text.get(from..)?;
            let at = match self.end {
                End::Separator => from + memchr(separator[0], rest)?,
                End::Quote => from + memchr2(b'"', b'\\', rest)?,
                End::Port => from + memrchr(b':', &text[from..word_end(from)])?,
                End::Path => return Some(from + memchr(b'/', rest)?),
                End::Word => return Some(word_end(from)),
                End::Line => return Some(text.len()),
            };
            if starts_with(&text[at..], separator) {
                return Some(at);
            }
            from = match self.end {
                End::Port => return None,
                End::Quote if text[at] == b'\\' => at + 2,
                _ => at + 1,
            };
        }
    }
}

fn after<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    starts_with(text.as_bytes(), prefix.as_bytes()).then(|| &text[prefix.len()..])
}

/// Prefixes here are empty or a few bytes long. Calling `memcmp` for them took 8% of a replay.
fn starts_with(text: &[u8], prefix: &[u8]) -> bool {
    text.len() >= prefix.len() && text.iter().zip(prefix).all(|(a, b)| a == b)
}
