//! `+`, `-`, `*` and `/`.

use std::borrow::Borrow;
use std::ops::{Add, Div, Mul, Sub};

use candle_core::Result;

use super::tensor::Tensor;

macro_rules! operators {
    ($([$Trait:ident $method:ident])+) => {$(
        operators!(sides Tensor, $Trait, $method);
        operators!(sides &Tensor, $Trait, $method);
    )+};
    (sides $Tensor:ty, $Trait:ident, $method:ident) => {
        operators!(@ $Trait, $method, [B: Borrow<Tensor>] |a: $Tensor, b: B| a.value(), b.borrow().value());
        operators!(@ $Trait, $method, [B: Borrow<Tensor>] |a: $Tensor, b: Result<B>| a.value(), b?.borrow().value());
        operators!(@ $Trait, $method, [B: Borrow<Tensor>] |a: Result<B>, b: $Tensor| a?.borrow().value(), b.value());
        operators!(@ $Trait, $method, [] |a: $Tensor, b: f64| a.value(), b);
        operators!(@ $Trait, $method, [] |a: f64, b: $Tensor| a, b.value());
    };
    (@ $Trait:ident, $method:ident, [$($generics:tt)*] |$a:ident: $A:ty, $b:ident: $B:ty| $left:expr, $right:expr) => {
        impl<$($generics)*> $Trait<$B> for $A {
            type Output = Result<Tensor>;

            #[track_caller]
            fn $method(self, $b: $B) -> Self::Output {
                let $a = self;
                Ok($Trait::$method($left, $right)?.into())
            }
        }
    };
}

operators!([Add add] [Sub sub] [Mul mul] [Div div]);
