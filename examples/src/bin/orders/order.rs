//! What the service stores and sends.

use serde::{Deserialize, Serialize};

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Order {
    pub(crate) id: i64,
    pub(crate) item: String,
    pub(crate) quantity: i32,
}

impl Order {
    pub(crate) fn to_json(&self) -> String {
        serde_json::to_string(self).expect("numbers and strings have a form in JSON")
    }
}

#[derive(Deserialize)]
pub(crate) struct NewOrder {
    pub(crate) item: String,
    pub(crate) quantity: i32,
}

impl NewOrder {
    pub(crate) fn check(&self) -> Result<(), &'static str> {
        if !(1..=100).contains(&self.item.len()) || self.item.contains(char::is_control) {
            return Err("give an item of 1 to 100 bytes, with no control characters");
        }
        if self.quantity < 1 {
            return Err("give a quantity of 1 or more");
        }
        Ok(())
    }
}

/// How many of one item have been ordered.
#[derive(Serialize)]
pub(crate) struct Total {
    pub(crate) item: String,
    pub(crate) quantity: i64,
}
