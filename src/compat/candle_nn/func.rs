//! Closures as modules that can be cloned.

use std::fmt;
use std::sync::Arc;

use crate::compat::candle::{Module, ModuleT, Result, Tensor};

macro_rules! funcs {
    ($($Func:ident $func:ident $Trait:ident $forward:ident ($($train:ident: $bool:ty)?);)+) => {$(
        #[derive(Clone)]
        pub struct $Func<'a>(Arc<dyn Fn(&Tensor $(, $bool)?) -> Result<Tensor> + Send + Sync + 'a>);

        impl<'a> $Func<'a> {
            pub fn new(f: impl Fn(&Tensor $(, $bool)?) -> Result<Tensor> + Send + Sync + 'a) -> Self {
                Self(Arc::new(f))
            }
        }

        pub fn $func<'a>(f: impl Fn(&Tensor $(, $bool)?) -> Result<Tensor> + Send + Sync + 'a) -> $Func<'a> {
            $Func::new(f)
        }

        impl $Trait for $Func<'_> {
            fn $forward(&self, x: &Tensor $(, $train: $bool)?) -> Result<Tensor> {
                self.0(x $(, $train)?)
            }
        }

        impl fmt::Debug for $Func<'_> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(stringify!($Func))
            }
        }
    )+};
}

funcs! {
    Func func Module forward ();
    FuncT func_t ModuleT forward_t (train: bool);
}
