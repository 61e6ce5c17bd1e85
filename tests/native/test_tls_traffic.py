"""The bundled `tls_traffic`, on private copies of libraries."""

import shutil
import sys

from perfbpfd.host import locations
from perfbpfd.probes.catalog import bundled
from tests.support.daemon import sh
from tests.support.workloads import SOURCES, run

# As in LibreSSL: the table has no newer functions, and all ways lead through SSL_write.
FORK = """
int SSL_read(void *ssl, char *data, int size) { return size; }
int SSL_write(void *ssl, char *data, int size) { return size; }
int SSL_write_ex(void *ssl, char *data, long size, long *count) { return (*count = SSL_write(ssl, data, size)) > 0; }
static int bio_write(void **bio, char *data, int size) { return SSL_write(*bio, data, size); }
static void *const table[] = {0, 0, bio_write, 0, 0};
void *const *BIO_f_ssl(void) { return table; }
int main(void)
{
    void *ssl = &ssl, *bio = ssl;
    long count;
    SSL_write_ex(ssl, "", 100000, &count), bio_write(&bio, "", 200000);
}
"""


def test_each_way_counts_once_and_a_missing_function_is_no_gap(engine, scrape, tmp_path):
    library = shutil.copy(locations.paths_under("", "libssl.so.3")[0], tmp_path / "libssl.so.3")
    (tmp_path / "fork.c").write_text(FORK)
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - -subj /CN=test"
    sh(f"cd {tmp_path} && gcc fork.c -o libssl.so.0 && openssl req -x509 {key} > both.pem")
    engine.apply(bundled()["tls_traffic"].read_text().replace("libssl:", f"{tmp_path}/libssl.so.*:"))
    sent = int(run(sys.executable, "-I", "-S", SOURCES / "tls_ways.py", library, tmp_path / "both.pem"))
    run(tmp_path / "libssl.so.0")
    assert scrape().by("tls_traffic_bytes_total", "direction") == {"read": sent, "write": sent + 300000}
    [probe] = engine.snapshot().probes
    assert (probe.warnings, any(probe.gaps.values())) == ((), False)
    assert scrape().books("tls_traffic").keys() == {"hits", "recorded", "filtered"}
