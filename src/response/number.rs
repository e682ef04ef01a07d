//! Numbers as header values, with no allocation below 10,000.

use std::sync::OnceLock;

use http::HeaderValue;

const SMALL: usize = 10_000;

/// The concatenation of "0000" to "9999".
static DIGITS: &str = {
    static BYTES: [u8; 4 * SMALL] = {
        let (mut bytes, mut index) = ([0; 4 * SMALL], 0);
        while index < bytes.len() {
            bytes[index] = b'0' + (index / 4 / 10_usize.pow(3 - index as u32 % 4) % 10) as u8;
            index += 1;
        }
        bytes
    };
    match str::from_utf8(&BYTES) {
        Ok(digits) => digits,
        Err(_) => panic!("digits are ASCII"),
    }
};

#[inline]
pub(super) fn to_header_value(number: u64) -> HeaderValue {
    if number >= SMALL as u64 {
        return number.into();
    }
    let end = 4 * number as usize + 4;
    let len = 1 + usize::from(number > 9) + usize::from(number > 99) + usize::from(number > 999);
    HeaderValue::from_static(&DIGITS[end - len..end])
}

/// Like [`to_header_value`]. A service has few distinct limits, so the text of a large one is
/// cached.
#[inline]
pub(super) fn limit_to_header_value(number: u64) -> HeaderValue {
    static CACHE: [OnceLock<(u64, String)>; 61] = [const { OnceLock::new() }; 61];
    if number < SMALL as u64 {
        return to_header_value(number);
    }
    match CACHE[number as usize % CACHE.len()].get_or_init(|| (number, number.to_string())) {
        (cached, text) if *cached == number => HeaderValue::from_static(text),
        _ => number.into(),
    }
}
