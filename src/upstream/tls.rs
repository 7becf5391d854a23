//! Which servers TLS trusts: those that the system's roots or a `ca_file` vouch for.

use std::{cell::OnceCell, sync::Arc};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

use crate::config::ConfigError;

/// The system's roots, read once and only if some provider needs TLS.
#[derive(Default)]
pub(crate) struct RootCertificates(OnceCell<Arc<RootCertStore>>);

impl RootCertificates {
    /// A TLS client that trusts the system's roots and `extra`. `user` names whom it is for, in a mistake.
    pub fn client_config(&self, extra: &[CertificateDer<'static>], user: &str) -> Result<ClientConfig, ConfigError> {
        let mut roots = Arc::clone(self.0.get_or_init(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            Arc::new(roots)
        }));
        if !extra.is_empty() {
            Arc::make_mut(&mut roots).add_parsable_certificates(extra.iter().cloned());
        }
        let mistake = |why: &dyn std::fmt::Display| ConfigError::new("", format!("{user} cannot use TLS: {why}"));
        if roots.is_empty() {
            return Err(
                mistake(&"this system has no root certificates").fix("install `ca-certificates`, or set `ca_file`")
            );
        }
        // An application's own choice comes first. Ours is rustls's default, which has post-quantum key exchange.
        let crypto = CryptoProvider::get_default().cloned().unwrap_or_else(|| aws_lc_rs::default_provider().into());
        let standard = WebPkiServerVerifier::builder_with_provider(roots, crypto.clone()).build();
        let verifier = Verifier { standard: standard.map_err(|error| mistake(&error))?, pinned: extra.to_vec() };
        let builder = ClientConfig::builder_with_provider(crypto).with_safe_default_protocol_versions();
        let builder = builder.map_err(|error| mistake(&error))?;
        Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth())
    }
}

/// The standard checks, with one exception: a server may present a certificate of `ca_file` that is marked as an
/// authority. That is what `openssl req -x509` makes, and curl accepts it.
#[derive(Debug)]
struct Verifier {
    standard: Arc<WebPkiServerVerifier>,
    pinned: Vec<CertificateDer<'static>>,
}

/// This error comes only after the certificate's dates have passed their check.
fn is_authority(error: &Error) -> bool {
    matches!(error, Error::InvalidCertificate(CertificateError::Other(other))
        if other.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity))
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.standard.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            Err(error) if is_authority(&error) && self.pinned.contains(certificate) => {
                verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            result => result,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.standard.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.standard.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.standard.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};

    use super::*;

    fn own_authority() -> CertificateDer<'static> {
        let mut params = CertificateParams::new(["gpu.test".into()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_before = date_time_ymd(2000, 1, 1);
        params.not_after = date_time_ymd(2010, 1, 1);
        params.self_signed(&KeyPair::generate().unwrap()).unwrap().into()
    }

    #[test]
    fn a_server_that_is_its_own_authority_needs_the_very_certificate_its_name_and_its_dates() {
        let pinned = own_authority();
        let mut roots = RootCertStore::empty();
        roots.add(pinned.clone()).unwrap();
        let standard = WebPkiServerVerifier::builder_with_provider(roots.into(), aws_lc_rs::default_provider().into());
        let verifier = Verifier { standard: standard.build().unwrap(), pinned: vec![pinned.clone()] };
        let accepts = |certificate, name: &'static str, year: u64| {
            let now = UnixTime::since_unix_epoch(Duration::from_hours((year - 1970) * 365 * 24));
            verifier.verify_server_cert(certificate, &[], &name.try_into().unwrap(), &[], now).is_ok()
        };
        let other = own_authority();
        assert!(accepts(&pinned, "gpu.test", 2005));
        assert!(!accepts(&other, "gpu.test", 2005));
        assert!(!accepts(&pinned, "other.test", 2005));
        assert!(!accepts(&pinned, "gpu.test", 1995));
        assert!(!accepts(&pinned, "gpu.test", 2015));
    }
}
