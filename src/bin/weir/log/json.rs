//! JSON lines, by the field names that nginx, Caddy and Traefik use.

use std::{borrow::Cow, fmt};

use http::HeaderName;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor},
};

use super::{
    address,
    fields::{Field, Fields, header, is_same_header},
    skip::Skip,
};

/// The names under which the report shows JSON lines.
pub(super) const NAMES: [&str; 3] = [JSON, CADDY, TRAEFIK];
const JSON: &str = "json";
const CADDY: &str = "caddy-json";
const TRAEFIK: &str = "traefik-json";

struct Line<'a, 'w> {
    fields: Fields<'a>,
    format: &'static str,
    is_access_log: bool,
    wanted: &'w [HeaderName],
}

/// The format's name, and the line's fields.
pub(super) fn read<'a>(
    text: &'a str,
    wanted: &[HeaderName],
) -> Result<(&'static str, Fields<'a>), Skip> {
    let mut line = Line { fields: Fields::default(), format: JSON, is_access_log: true, wanted };
    let mut json = serde_json::Deserializer::from_str(text);
    let read = Value(&mut line, Place::Object).deserialize(&mut json).and_then(|()| json.end());
    read.map_err(|_| Skip::InvalidJson)?;
    let Line { mut fields, format, is_access_log, .. } = line;
    if !is_access_log {
        return Err(Skip::NotAccessLog);
    }
    // Unless it is set to be strict, Caddy takes `client_ip` from the left of the chain, where
    // the client writes.
    let chain = &fields[Field::Forwarded];
    if format == CADDY
        && chain.contains(',')
        && address::first_entry(chain) == &fields[Field::Client]
    {
        let chain = chain.to_owned();
        fields.set(Field::Client, u8::MAX, chain.into());
    }
    Ok((format, fields))
}

/// Caddy's error, debug and admin lines have a request's fields too.
fn is_another_caddy_log(logger: &str) -> bool {
    let is_caddys = logger.starts_with("http.") || matches!(logger, "admin" | "admin.api" | "tls");
    is_caddys && !logger.starts_with("http.log.access")
}

#[derive(Clone, Copy)]
enum Place<'n> {
    Object,
    Field(Field, u8),
    Logger,
    Headers,
    Header(&'n str),
}

impl Place<'_> {
    /// Where the member `name` of the object in this place goes.
    fn of_member(self, name: &str) -> Option<Place<'_>> {
        let is_nested = match self {
            Self::Headers => return Some(Place::Header(name)),
            Self::Object => false,
            // Caddy's `request` is an object with more of the same fields.
            Self::Field(Field::Request, _) => true,
            _ => return None,
        };
        match (name, Field::named(name)) {
            // Unlike nginx's, Caddy's `uri` is from before any rewrite.
            ("uri", _) if is_nested => Some(Place::Field(Field::Target, 1)),
            (_, Some((field, rank))) => Some(Place::Field(field, rank)),
            ("logger", _) => Some(Place::Logger),
            ("headers", _) => Some(Place::Headers),
            _ if name.starts_with("x_") => Some(Place::Header(name)),
            _ => name.strip_prefix("http_").or(name.strip_prefix("request_")).map(Place::Header),
        }
    }
}

/// Reads one value into its place, with no tree in between.
struct Value<'l, 'n, 'a, 'w>(&'l mut Line<'a, 'w>, Place<'n>);

impl<'a> Value<'_, '_, 'a, '_> {
    fn put<E>(self, text: Cow<'a, str>) -> Result<(), E> {
        let Line { fields, is_access_log, wanted, .. } = self.0;
        match self.1 {
            Place::Header(name) if is_same_header(name, "x-forwarded-for") => {
                fields.extend_forwarded(text);
            }
            Place::Header(name) => fields.headers.extend(header(wanted, name, &text)),
            Place::Field(field, rank) => fields.set(field, rank, text),
            Place::Logger => *is_access_log = !is_another_caddy_log(&text),
            Place::Object | Place::Headers => {}
        }
        Ok(())
    }
}

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> DeserializeSeed<'a> for Value<'_, '_, 'a, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'a>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

impl<'a> Visitor<'a> for Value<'_, '_, 'a, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a field of an access log")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<(), M::Error> {
        if let Place::Field(Field::Request, _) = self.1 {
            self.0.format = CADDY;
        }
        while let Some(Name(name)) = map.next_key()? {
            if name == "RequestPath" {
                self.0.format = TRAEFIK;
            }
            match self.1.of_member(&name) {
                Some(place) => map.next_value_seed(Value(self.0, place))?,
                None => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }

    fn visit_seq<S: SeqAccess<'a>>(self, mut items: S) -> Result<(), S::Error> {
        while items.next_element_seed(Value(self.0, self.1))?.is_some() {}
        Ok(())
    }

    fn visit_borrowed_str<E: Error>(self, text: &'a str) -> Result<(), E> {
        self.put(text.into())
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        self.put(text.to_owned().into())
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<(), E> {
        self.put(number.to_string().into())
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<(), E> {
        self.put(number.to_string().into())
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<(), E> {
        self.put(number.to_string().into())
    }

    fn visit_bool<E: Error>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        Ok(())
    }
}
