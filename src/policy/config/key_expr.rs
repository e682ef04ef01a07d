//! Key expressions, such as `user or ip` and `header:x-tenant and route`.

use std::{fmt, sync::Arc};

use super::values::from_text;
use crate::{
    key::{self, KeyExtractor},
    util::error::{ConfigError, require},
};

const MAX_TERMS: usize = 16;

pub(crate) type Extractor = Arc<dyn KeyExtractor>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Term {
    Ip,
    Global,
    Route,
    Method,
    Header(String),
    Query(String),
    Cookie(String),
    Registered(String),
}

/// Alternatives joined by `or`, each of terms joined by `and`, which binds tighter.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct KeyExpr(Vec<Vec<Term>>);

from_text!(KeyExpr: "a key such as `user or ip`");

impl Default for KeyExpr {
    fn default() -> Self {
        Self(vec![vec![Term::Ip]])
    }
}

impl Term {
    pub(crate) fn parse(word: &str) -> Result<Self, ConfigError> {
        let (kind, name) = word.split_once(':').unwrap_or((word, ""));
        let is_name = word.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-');
        Ok(match (kind.to_lowercase().as_str(), name) {
            ("ip", "") => Self::Ip,
            ("global", "") => Self::Global,
            ("route", "") => Self::Route,
            ("method", "") => Self::Method,
            ("header" | "query" | "cookie", "") => {
                return Err(ConfigError::new(format!(
                    "{word:?} names no field: write {kind}:NAME, with no space"
                )));
            }
            ("header", _) => key::header(name).map(|_| Self::Header(name.to_lowercase()))?,
            ("query", _) => Self::Query(name.into()),
            ("cookie", _) => Self::Cookie(name.into()),
            (lower, _) if is_name && !matches!(lower, "" | "and" | "or") => {
                Self::Registered(word.into())
            }
            _ => {
                return Err(ConfigError::new(format!(
                    "{word:?} is not a key: use ip, global, route, method, header:NAME, query:NAME, cookie:NAME or a registered name"
                )));
            }
        })
    }
}

impl KeyExpr {
    pub(crate) fn parse(text: &str) -> Result<Self, ConfigError> {
        let (mut words, mut choices, mut terms) = (text.split_whitespace(), Vec::new(), Vec::new());
        for _ in 0..MAX_TERMS {
            let word = words.next();
            require!(
                word.is_some(),
                "the key {text:?} is incomplete: write one such as `ip` or `user or ip`"
            );
            terms.push(Term::parse(word.unwrap_or_default())?);
            let operator = words.next().map(str::to_lowercase);
            if operator.as_deref() != Some("and") {
                choices.push(std::mem::take(&mut terms));
            }
            match operator.as_deref() {
                None => return Ok(Self(choices)),
                Some("and" | "or") => {}
                Some(other) => {
                    return Err(ConfigError::new(format!(
                        "{other:?} is out of place in the key: join keys with `or` or `and`"
                    )));
                }
            }
        }
        Err(ConfigError::new(format!("the key has more than {MAX_TERMS} parts: shorten it")))
    }

    pub(crate) fn terms(&self) -> impl Iterator<Item = &Term> {
        self.0.iter().flatten()
    }

    pub(crate) fn alternatives(&self) -> &[Vec<Term>] {
        &self.0
    }

    /// Whether a request that has a client address can lack every alternative.
    pub(crate) fn can_be_missing(&self) -> bool {
        let is_optional = |term: &Term| !matches!(term, Term::Ip | Term::Global | Term::Method);
        self.0.iter().all(|terms| terms.iter().any(is_optional))
    }

    pub(crate) fn is_global(&self) -> bool {
        self.terms().eq([&Term::Global])
    }

    /// Calls `term` for each term, in order.
    pub(crate) fn build(
        &self,
        mut term: impl FnMut(&Term) -> Result<Extractor, ConfigError>,
    ) -> Result<Extractor, ConfigError> {
        let both = |a: Result<Extractor, _>, b: Result<Extractor, _>| {
            Ok(Arc::new(a?.and(b?)) as Extractor)
        };
        let either =
            |a: Result<Extractor, _>, b: Result<Extractor, _>| Ok(Arc::new(a?.or(b?)) as Extractor);
        let choices = self.0.iter().filter_map(|terms| terms.iter().map(&mut term).reduce(both));
        choices.reduce(either).expect("parsing gives at least one term")
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip => f.write_str("ip"),
            Self::Global => f.write_str("global"),
            Self::Route => f.write_str("route"),
            Self::Method => f.write_str("method"),
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Query(name) => write!(f, "query:{name}"),
            Self::Cookie(name) => write!(f, "cookie:{name}"),
            Self::Registered(name) => f.write_str(name),
        }
    }
}

impl fmt::Display for KeyExpr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let choice =
            |terms: &Vec<Term>| terms.iter().map(Term::to_string).collect::<Vec<_>>().join(" and ");
        f.write_str(&self.0.iter().map(choice).collect::<Vec<_>>().join(" or "))
    }
}
