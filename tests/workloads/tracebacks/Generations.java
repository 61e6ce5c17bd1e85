import java.io.InputStream;
import java.nio.charset.StandardCharsets;
import java.util.function.LongConsumer;

/** Loads, compiles and unloads one class after another, each with its own name and in the memory of the last. */
public class Generations extends ClassLoader {
    public static class Number000 implements LongConsumer {
        public void accept(long number) {
            for (int turn = 1; turn <= 20_000; turn++) {
                pass(turn % 10_000 == 1 ? number : 0);
            }
        }

        void pass(long number) {
            Generations.stamp(number);
        }
    }

    public static void stamp(long number) {
        Tracebacks.stamp(number);
    }

    LongConsumer make(String template, int number) throws Exception {
        byte[] code = template.replace("Number000", String.format("Number%03d", number)).getBytes("ISO-8859-1");
        return (LongConsumer) defineClass(null, code, 0, code.length).getConstructor().newInstance();
    }

    public static void main(String[] arguments) throws Exception {
        System.load(arguments[0]);
        InputStream file = Generations.class.getResourceAsStream("Generations$Number000.class");
        String template = new String(file.readAllBytes(), StandardCharsets.ISO_8859_1);
        for (int number = 1; number <= Integer.parseInt(arguments[1]); number++) {
            System.gc();
            new Generations().make(template, number).accept(number);
        }
        System.out.println("done");
        System.in.read();
        new Generations().make(template, 999).accept(999);
        System.out.println("done");
        System.in.read();
    }
}
