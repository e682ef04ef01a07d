//! The scalar values of a policy. Each is validated as it is deserialized, so that an error has a
//! location.

use std::{fmt, marker::PhantomData, ops::Deref, str::FromStr, time::Duration};

use http::{Method, StatusCode};
use serde::{
    Deserialize, Deserializer,
    de::{self, IntoDeserializer, SeqAccess, Visitor, value::SeqAccessDeserializer},
};

use crate::{
    algorithm::Kind,
    util::error::{ConfigError, require},
};

/// Implements `Deserialize` through `parse(&str)`, for scalars of any type.
macro_rules! from_text {
    ($($type:ty: $expected:literal),* $(,)?) => {$(
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                from.deserialize_any($crate::policy::config::values::Text(<$type>::parse, $expected))
            }
        }
    )*};
}
pub(crate) use from_text;

pub(crate) struct Text<T>(pub(crate) fn(&str) -> Result<T, ConfigError>, pub(crate) &'static str);

impl<T> Visitor<'_> for Text<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.1)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        (self.0)(text.trim()).map_err(E::custom)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

from_text! {
    Span: "a time such as 30s",
    Verb: "a method such as POST",
    Status: "a status such as 401 or 5xx",
    Host: "a host such as api.example.com",
    Kind: "an algorithm such as token-bucket",
}

/// One of an enum's words, in any case.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Word<T>(pub(crate) T);

impl<'de, T: de::DeserializeOwned> Deserialize<'de> for Word<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let parse = |text: &str| {
            let word = T::deserialize(text.to_lowercase().into_deserializer());
            word.map_err(|error: de::value::Error| ConfigError::new(error.to_string()))
        };
        from.deserialize_any(Text(parse, "a word")).map(Self)
    }
}

/// A list, or one item standing alone.
#[derive(Clone)]
pub(crate) struct List<T>(pub(crate) Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Items<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Items<T> {
            type Value = Vec<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a list, such as [a, b]")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items))
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
                T::deserialize(text.into_deserializer()).map(|item| vec![item])
            }

            fn visit_u64<E: de::Error>(self, number: u64) -> Result<Vec<T>, E> {
                self.visit_str(&number.to_string())
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Vec<T>, E> {
                self.visit_str(&number.to_string())
            }

            fn visit_unit<E: de::Error>(self) -> Result<Vec<T>, E> {
                Ok(Vec::new())
            }
        }

        from.deserialize_any(Items(PhantomData)).map(Self)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Span(pub(crate) Duration);

impl Span {
    pub(super) fn parse(text: &str) -> Result<Self, ConfigError> {
        require!(
            text.trim_start_matches(|c: char| !c.is_alphabetic()) != "M",
            "{text:?} could be minutes or months: write min, or a number of days"
        );
        humantime::parse_duration(&text.to_lowercase()).map(Self).map_err(|_| {
            ConfigError::new(format!("{text:?} is not a time: write a number and a unit, such as 500ms, 30s, 15min, 1h or 1day"))
        })
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

/// Digits, which may be grouped in threes: `10000`, `10_000`, `10,000`, `10 000`.
pub(super) fn parse_integer<T: FromStr>(text: &str) -> Option<T> {
    let groups: Vec<_> = text.trim().split(['_', ',', ' ', '\u{a0}', '\u{202f}']).collect();
    groups[1..].iter().all(|group| group.len() == 3).then(|| groups.concat().parse().ok())?
}

#[derive(Clone)]
pub(crate) struct Verb(pub(crate) Method);

impl Verb {
    /// A misspelt method would match nothing, so only known ones are taken.
    fn parse(text: &str) -> Result<Self, ConfigError> {
        const KNOWN: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS CONNECT TRACE QUERY PURGE \
            PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK REPORT SEARCH";
        let method = KNOWN.split(' ').find(|known| known.eq_ignore_ascii_case(text));
        (method.and_then(|method| method.parse().ok()).map(Self)).ok_or_else(|| {
            ConfigError::new(format!("{text:?} is not a method: use one of {KNOWN}"))
        })
    }

    pub(crate) fn covers(&self, method: &Method) -> bool {
        self.0.as_str().eq_ignore_ascii_case(method.as_str())
            || self.0 == Method::GET && method == Method::HEAD
    }
}

/// `401`, or a class such as `5xx`.
#[derive(Clone, Copy)]
pub(crate) struct Status {
    first: u16,
    last: u16,
}

impl Status {
    fn parse(text: &str) -> Result<Self, ConfigError> {
        let bound = |digits| text.to_lowercase().replace("xx", digits).parse().ok();
        match (bound("00"), bound("99")) {
            (Some(first @ 100..), Some(last @ ..600)) => Ok(Self { first, last }),
            _ => Err(ConfigError::new(format!(
                "{text:?} is not a status: write 100 to 599, or a class such as 5xx"
            ))),
        }
    }

    pub(crate) fn covers(self, status: StatusCode) -> bool {
        (self.first..=self.last).contains(&status.as_u16())
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.first == self.last {
            self.first.fmt(f)
        } else {
            write!(f, "{}xx", self.first / 100)
        }
    }
}

/// In lower case, with no trailing dot. A wildcard keeps its `*`.
#[derive(Clone)]
pub(crate) struct Host(pub(crate) String);

impl Host {
    fn parse(text: &str) -> Result<Self, ConfigError> {
        let host = text.trim_end_matches('.').to_ascii_lowercase();
        let name = host.strip_prefix("*.").unwrap_or(&host);
        require!(
            name.parse::<http::uri::Authority>().is_ok_and(|authority| authority.host() == name)
                && !name.contains('*'),
            "{text:?} is not a host: write api.example.com or \"*.example.com\", with no scheme or port"
        );
        Ok(Self(host))
    }
}

impl Kind {
    fn parse(text: &str) -> Result<Self, ConfigError> {
        use Kind::*;
        let all =
            [SlidingWindow, SlidingLog, SlidingCounter, FixedWindow, TokenBucket, LeakyBucket];
        let name = text.to_lowercase().replace(['_', ' '], "-");
        all.into_iter().find(|kind| kind.name() == name).ok_or_else(|| {
            ConfigError::new(format!(
                "{text:?} is not an algorithm: use one of {}",
                all.map(Self::name).join(", ")
            ))
        })
    }
}
