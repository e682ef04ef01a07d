//! Some logs give clients by host name. The limiter keys on addresses, so each name stands as one
//! in 4000::/3, which is not in use.

use std::{collections::HashMap, net::Ipv6Addr, sync::Arc};

use tower_weir::key::Key;

const FIRST: u32 = 0x4000_0000;

#[derive(Default)]
pub struct Names {
    numbers: HashMap<Arc<str>, u32>,
    names: Vec<Arc<str>>,
}

impl Names {
    /// Names differ in their first 32 bits, so that grouping by prefix keeps them apart.
    pub(super) fn address(&mut self, name: &str) -> Ipv6Addr {
        let number = self.numbers.get(name).copied().unwrap_or_else(|| {
            let (name, number) = (Arc::from(name), self.names.len() as u32);
            self.names.push(Arc::clone(&name));
            self.numbers.insert(name, number);
            number
        });
        Ipv6Addr::from_bits(u128::from(FIRST + number) << 96)
    }

    /// The key as the log spelt it.
    pub fn spell(&self, key: &Key) -> String {
        let name = |word: &str| {
            let number = (word.parse::<Ipv6Addr>().ok()?.to_bits() >> 96) as u32;
            Some(&**self.names.get(number.checked_sub(FIRST)? as usize)?)
        };
        key.reveal().split(' ').map(|word| name(word).unwrap_or(word)).collect::<Vec<_>>().join(" ")
    }
}
