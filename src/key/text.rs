//! Converts a key to and from text, for admin tools.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::{
    Key,
    value::{FALLBACK, LONG, SEPARATOR, V4, V6, V6_NETWORK},
};

impl Key {
    /// The parts as text, joined by spaces. It may hold a secret, and control characters. Two keys
    /// can read the same, so name one by [`to_hex`](Self::to_hex).
    pub fn reveal(&self) -> String {
        let (mut rest, mut parts) = (self.bytes(), Vec::new());
        while let Some((tag, part)) = next_part(&mut rest) {
            let bits = || part.iter().fold(0, |bits, byte| bits << 8 | u128::from(*byte));
            parts.push(match tag {
                V4 => Ipv4Addr::from_bits(bits() as u32).to_string(),
                V6_NETWORK => Ipv6Addr::from_bits(bits() << 64).to_string(),
                V6 => Ipv6Addr::from_bits(bits()).to_string(),
                SEPARATOR.. => continue,
                _ => String::from_utf8_lossy(part).into_owned(),
            });
        }
        parts.join(" ")
    }

    /// The exact key in hexadecimal, for a form or a JSON body. It is as secret as the key. The
    /// key that requests share under [`OnMissing::Share`](super::OnMissing::Share) is
    /// the empty string.
    pub fn to_hex(&self) -> String {
        let digits = self.bytes().iter().flat_map(|byte| [byte >> 4, byte & 15]);
        digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
    }

    /// The key that [`to_hex`](Self::to_hex) gave `text` for, or `None` if it is not one.
    pub fn from_hex(text: &str) -> Option<Self> {
        let digit = |byte: &u8| char::from(*byte).to_digit(16);
        let mut key = Self::new();
        for pair in text.as_bytes().chunks(2) {
            key.append(&[(digit(&pair[0])? << 4 | digit(pair.get(1)?)?) as u8]);
        }
        let mut rest = key.bytes();
        while !rest.is_empty() {
            next_part(&mut rest)?;
        }
        Some(key)
    }
}

/// Takes a tag and its value from the front of `rest`. `None` at the end, or if it is malformed.
fn next_part<'a>(rest: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let (&tag, tail) = rest.split_first()?;
    let (len, tail) = match tag {
        ..LONG => (tag.into(), tail),
        LONG => {
            let (len, tail) = tail.split_first_chunk()?;
            (u64::from_le_bytes(*len).try_into().ok()?, tail)
        }
        V4 => (4, tail),
        V6_NETWORK => (8, tail),
        V6 => (16, tail),
        SEPARATOR..=FALLBACK => (0, tail),
        _ => return None,
    };
    let part;
    (part, *rest) = tail.split_at_checked(len)?;
    Some((tag, part))
}
