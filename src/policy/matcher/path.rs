//! Path patterns in axum's syntax, and a tree that finds all that match. A router would find only
//! the best, and refuse patterns that overlap.

use hashbrown::HashTable;
use http::request::Parts;

use super::normalization::{self, Readings};
use crate::{
    policy::config::values::from_text,
    util::error::{ConfigError, require},
};

const MAX_SEGMENTS: usize = 64;

#[derive(Clone, PartialEq)]
enum Segment {
    Literal(Vec<u8>),
    /// `prefix{name}suffix`
    Parameter(Vec<u8>, Vec<u8>),
    /// `prefix{*name}`
    Rest(Vec<u8>),
}

impl Segment {
    fn parse(text: &[u8]) -> Option<Self> {
        let (mut rest, mut literal, mut prefix) = (text, Vec::new(), None);
        loop {
            rest = match rest {
                [] => break,
                [b'{', b'{', tail @ ..] | [b'}', b'}', tail @ ..] => {
                    literal.push(rest[0]);
                    tail
                }
                [b'{', tail @ ..] if prefix.is_none() => {
                    let (name, tail) = tail.split_at(tail.iter().position(|&byte| byte == b'}')?);
                    match name {
                        [] | [b'*'] => return None,
                        [b'*', ..] => return (tail == b"}").then_some(Self::Rest(literal)),
                        _ => prefix = Some(std::mem::take(&mut literal)),
                    }
                    &tail[1..]
                }
                [b'{' | b'}', ..] => return None,
                [byte, tail @ ..] => {
                    literal.push(*byte);
                    tail
                }
            };
        }
        Some(match prefix {
            Some(prefix) => Self::Parameter(prefix, literal),
            None => Self::Literal(literal),
        })
    }

    fn parse_all(path: &[u8]) -> Option<Vec<Self>> {
        let segments: Vec<_> =
            path[1..].split(|&byte| byte == b'/').map(Self::parse).collect::<Option<_>>()?;
        let early_rest = segments.iter().rev().skip(1).any(|it| matches!(it, Self::Rest(_)));
        (!early_rest && segments.len() <= MAX_SEGMENTS).then_some(segments)
    }
}

/// A valid pattern. It is kept as text, since a file's aliases can repeat one many times over.
#[derive(Clone)]
pub(crate) struct Pattern {
    pub(crate) text: String,
}

from_text!(Pattern: "a path such as /login, in quotes if it has braces");

impl Pattern {
    pub(in crate::policy) fn parse(text: &str) -> Result<Self, ConfigError> {
        require!(text.starts_with('/'), "{text:?} is not a path: start it with /");
        require!(
            !text.contains(['?', '#', ' ']),
            "{text:?} is more than a path: remove what follows it, or write a space as %20"
        );
        require!(
            !text.contains("/:") && !text.replace("{*", "").contains('*'),
            "{text:?} is not in axum's syntax: write {{name}} for one segment, and {{*rest}} for all that follow"
        );
        Segment::parse_all(text.as_bytes()).ok_or_else(|| {
            ConfigError::new(format!(
                "{text:?} is not a path pattern: use up to {MAX_SEGMENTS} segments, each with at most one {{name}}, and {{*rest}} only at the end"
            ))
        })?;
        Ok(Self { text: text.into() })
    }
}

/// A hash with no key: only the policy's author chooses what the tables hold.
#[inline]
fn fingerprint(segment: &[u8]) -> u64 {
    let sum = segment.iter().fold(0, |sum: u64, &byte| sum.wrapping_mul(33) ^ u64::from(byte));
    sum.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// A pattern's number, and which readings of a path it is meant for.
pub(in crate::policy) type Hit = (u32, Readings);

#[derive(Default)]
pub(in crate::policy) struct Tree {
    /// By their [`fingerprint`].
    literals: HashTable<(Vec<u8>, Box<Tree>)>,
    parameters: Vec<(Affixes, Tree)>,
    rests: Vec<(Vec<u8>, Hit)>,
    ends: Vec<Hit>,
}

/// What stands before and after a parameter in its segment.
type Affixes = (Vec<u8>, Vec<u8>);

impl Tree {
    pub(in crate::policy) fn insert(&mut self, pattern: &Pattern, id: u32) {
        let text = pattern.text.as_bytes();
        let raw = Segment::parse_all(text).expect("a pattern is valid");
        normalization::distinct(text, |text, readings| {
            self.add(Segment::parse_all(text).as_ref().unwrap_or(&raw), (id, readings));
        });
    }

    fn add(&mut self, segments: &[Segment], hit: Hit) {
        match segments {
            [] => self.ends.push(hit),
            [Segment::Rest(prefix), ..] => self.rests.push((prefix.clone(), hit)),
            [Segment::Literal(text), rest @ ..] => {
                let entry = self.literals.entry(
                    fingerprint(text),
                    |it| it.0 == *text,
                    |it| fingerprint(&it.0),
                );
                entry.or_insert_with(|| (text.clone(), Box::default())).into_mut().1.add(rest, hit);
            }
            [Segment::Parameter(prefix, suffix), rest @ ..] => {
                let ends = (prefix.clone(), suffix.clone());
                let at =
                    self.parameters.binary_search_by(|it| it.0.cmp(&ends)).unwrap_or_else(|at| {
                        self.parameters.reserve_exact(1);
                        self.parameters.insert(at, (ends, Self::default()));
                        at
                    });
                self.parameters[at].1.add(rest, hit);
            }
        }
    }

    /// Calls `found` with each pattern that a reading of the path matches, perhaps more than once.
    pub(in crate::policy) fn search(&self, head: &Parts, found: &mut impl FnMut(Hit)) {
        normalization::distinct(crate::key::path::full_path(head).as_bytes(), |text, readings| {
            let mut found = |(id, meant_for): Hit| {
                if meant_for & readings != 0 {
                    found((id, meant_for & readings))
                }
            };
            text.strip_prefix(b"/").inspect(|text| self.walk(Some(text), &mut found));
        });
    }

    /// `path` is what follows a slash, or `None` at the end.
    fn walk(&self, path: Option<&[u8]>, found: &mut impl FnMut(Hit)) {
        let Some(path) = path else { return self.ends.iter().copied().for_each(found) };
        for (prefix, hit) in &self.rests {
            if path.len() > prefix.len() && path.starts_with(prefix) {
                found(*hit);
            }
        }
        let end = path.iter().position(|&byte| byte == b'/');
        let (segment, rest) =
            end.map_or((path, None), |end| (&path[..end], Some(&path[end + 1..])));
        if !self.literals.is_empty()
            && let Some((_, next)) = self.literals.find(fingerprint(segment), |it| it.0 == segment)
        {
            next.walk(rest, found);
        }
        for ((prefix, suffix), next) in &self.parameters {
            // Like axum, a parameter may be empty anywhere but at the end.
            let least = prefix.len() + suffix.len() + usize::from(rest.is_none());
            if segment.len() >= least
                && (prefix.is_empty() || segment.starts_with(prefix))
                && (suffix.is_empty() || segment.ends_with(suffix))
            {
                next.walk(rest, found);
            }
        }
    }
}
