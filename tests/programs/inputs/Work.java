import java.util.TreeMap;

/** Classes to load, an exception, reflection and a hot loop. */
public class Work {
    static int step(int value) {
        return value % 2 == 0 ? value / 2 : 3 * value + 1;
    }

    public static void main(String[] arguments) throws Exception {
        TreeMap<String, Integer> lengths = new TreeMap<>();
        for (String word : "the quick brown fox".split(" ")) lengths.put(word.intern(), word.length());
        System.out.println(lengths);
        try {
            Integer.parseInt("many");
        } catch (NumberFormatException error) {
            System.out.println(error.getStackTrace().length);
        }
        System.out.println(Work.class.getDeclaredMethod("step", int.class).invoke(null, 7));
        int total = 0;
        for (int value = 0; value < 1000; value++) total += step(value);
        System.out.println(total);
    }
}
